"""What surrounds a training loop: the run folder, logs, progress, checkpoints and signals."""
