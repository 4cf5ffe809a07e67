"""Score predictions against the ground truth, and show the scores as text, CSV and a report."""
