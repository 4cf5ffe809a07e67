"""The napari plug-in. Of the rest of Segwright, it uses only the public names."""
