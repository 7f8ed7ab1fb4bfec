"""The two inference engines: ONNX Runtime and TensorFlow."""
