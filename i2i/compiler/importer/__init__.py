"""From another tool's ONNX graph to the operator graph."""
