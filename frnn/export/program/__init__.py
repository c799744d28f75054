"""A traced step as a flat program of six kinds of operation, which both back ends translate."""

from frnn.export.program.builder import Memory, Node, Program, Run, runs_of
from frnn.export.program.trace import trace

__all__ = ["Memory", "Node", "Program", "Run", "runs_of", "trace"]
