"""One module for each plug-in. They never import each other."""
