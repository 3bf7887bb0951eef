"""Running operators and models, in ONNX Runtime or NumPy."""
