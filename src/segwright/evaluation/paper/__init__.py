"""What a paper needs of an evaluation: its tables, a Bland-Altman plot, and a paragraph of methods."""
