"""What users look at: progress, tables and pictures."""
