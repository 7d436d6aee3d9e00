"""Episodes between an environment and an engine, and their rewards."""
