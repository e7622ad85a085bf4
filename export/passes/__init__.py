"""Rewrites of an ONNX graph. None of them needs torch."""
