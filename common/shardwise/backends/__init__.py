"""All that knows about launchers, DDP, FSDP and DeepSpeed."""
