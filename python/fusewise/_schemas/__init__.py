"""What the library declares of its ops. The reference formulas and the functions build on it."""
