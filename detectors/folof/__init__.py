"""FOLOF: fuzzy clustering, pruning by objective function, and LOF. Equation numbers are the paper's."""
