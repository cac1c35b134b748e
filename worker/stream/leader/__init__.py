"""Tasks that run once per deployment, on the scorer that is assigned partition 0 of the by-asset topic."""
