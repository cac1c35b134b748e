"""FOLOF on one window of readings, and its comparison with the live scores."""
