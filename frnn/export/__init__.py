"""Exporting a step as C or ONNX."""
