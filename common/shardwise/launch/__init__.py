"""What the launcher, its YAML and the DeepSpeed JSON asked for, and whether they agree."""
