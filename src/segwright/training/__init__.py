"""What all tasks share in training: the base class of their targets and loss, methods, and monitoring."""
