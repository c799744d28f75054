"""Simpler models to compare the networks with, one to a file. Files named _* are shared code."""
