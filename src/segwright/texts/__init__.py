"""Text classification: reading text files, tokenizing, and the model."""
