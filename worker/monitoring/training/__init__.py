"""Training of a model from a healthy history, and the gates that a retrained model must pass."""
