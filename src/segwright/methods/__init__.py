"""Training methods (`--with`), one module each. They never import each other: shared code has separate modules."""
