"""Read and write the models and the configurations of other tools."""
