"""The commands as Python functions, one module each."""
