"""Moved to `startup`."""

from frnn.hardware.startup import settle_platform

__all__ = ["settle_platform"]
