"""A step as a folder of C99: header, source, weights, reference vectors, their test and a bench."""

from frnn.export.c.files import c_files, check_name

__all__ = ["c_files", "check_name"]
