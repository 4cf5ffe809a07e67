"""One module for each method. They never import each other: what several share has a module of its own."""
