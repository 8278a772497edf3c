"""What a script calls: the `Accelerator`, its loaders, and the training step."""
