"""A model as one file: safetensors, ONNX or a bioimage.io package."""
