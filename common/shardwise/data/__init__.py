"""Data sets. They know nothing of backends or runs."""
