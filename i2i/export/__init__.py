"""Exporting checkpoints and model files for deployment, with a parity check."""

from i2i.export.api import to_native, to_onnx, to_tensorrt, to_web

__all__ = ["to_native", "to_onnx", "to_tensorrt", "to_web"]
