"""`StepSpec` is now in step.py."""

from frnn.predictor.step import StepSpec

__all__ = ["StepSpec"]
