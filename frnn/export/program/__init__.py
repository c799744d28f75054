"""A traced step as a flat program of a few kinds of operation, for C and ONNX to translate."""

from frnn.export.program.builder import Memory, Node, Program, Run, runs_of
from frnn.export.program.trace import trace

__all__ = ["Memory", "Node", "Program", "Run", "runs_of", "trace"]
