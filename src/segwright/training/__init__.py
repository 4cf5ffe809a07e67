"""Training code shared by all tasks: the base class for targets and losses, method set-up, and monitoring."""
