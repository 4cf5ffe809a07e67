"""What is particular to texts: their files, their word pieces, their batches, and a model that classifies them."""
