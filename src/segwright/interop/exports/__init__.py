"""Export a model as ONNX or as a bioimage.io package, and run the ONNX file."""
