"""The backends: one process, DDP, FSDP, DeepSpeed ZeRO and DeepSpeed's pipeline."""
