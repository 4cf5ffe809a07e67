"""Finding the cases in a data folder, in each layout that Segwright knows."""
