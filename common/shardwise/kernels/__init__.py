"""Hand-tuned operations, each beside its plain form."""
