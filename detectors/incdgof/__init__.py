"""IncDGOF: the incremental dynamical Gaussian kernel density outlier factor. Equation numbers are the paper's."""
