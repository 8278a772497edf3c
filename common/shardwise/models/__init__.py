"""Networks. They know nothing of backends or runs."""
