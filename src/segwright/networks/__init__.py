"""Networks, built from plain descriptions."""
