"""Files that survive a crash, and that execute nothing when they are read."""
