# DDP: every rank holds the whole model and optimizer.
distributed_type: MULTI_GPU  # starts CPU ranks too
num_processes: auto  # one rank a GPU, else one a core
# mixed_precision: bf16  # or fp16; without this line, float32
dynamo_backend: 'no'  # or inductor, for torch.compile
mpirun_config:  # Accelerate takes launcher flags from any section
  quiet: true  # no traceback of the launcher's own below a recipe's message
