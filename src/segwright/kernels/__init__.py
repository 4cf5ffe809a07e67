"""Segwright's own CPU kernels, written in C: convolutions, and norms fused with their activation."""
