"""The export to ONNX. Its modules need the extra `onnx`."""
