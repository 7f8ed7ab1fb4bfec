"""ONNX conversion, int8 quantization, the parity check and the ONNX cache."""
