"""nnU-Net v2's model folders, run without nnU-Net. Names in its files are matched against lists, never imported."""
