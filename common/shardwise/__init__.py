"""Training recipes that give the same result on every backend."""
