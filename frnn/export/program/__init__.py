"""A traced step as a flat program of a few kinds of operation, for C and ONNX to translate."""
