"""What only a GPU has: TF32, and steps that are captured in CUDA graphs."""
