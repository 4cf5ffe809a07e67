"""A model as one file: safetensors, ONNX or a bioimage.io package."""

MARK = "made by segwright export"
"""Each holds these bytes, and only a file that does is ever replaced."""
