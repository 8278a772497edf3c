# FSDP2: parameters, gradients and optimizer state are sharded, and gathered a block at a time.
distributed_type: FSDP
num_processes: auto  # one rank a GPU, else one a core
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
# mixed_precision: bf16  # or fp16; without this line, float32
dynamo_backend: 'no'  # or inductor, for torch.compile
mpirun_config:  # Accelerate takes launcher flags from any section
  quiet: true  # no traceback of the launcher's own below a recipe's message
