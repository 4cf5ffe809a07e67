"""What tasks share in training: the network, the patch streams, validation and the diagnosis."""
