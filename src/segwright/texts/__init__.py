"""All that is particular to texts: reading them, their word pieces, and their model."""
