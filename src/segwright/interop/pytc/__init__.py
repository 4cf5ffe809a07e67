"""Translates the configuration files of PyTorch Connectomics, version 1."""
