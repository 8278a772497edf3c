# One process, on one GPU or on the CPU.
distributed_type: 'NO'
num_processes: 1
# mixed_precision: bf16  # or fp16; without this line, float32
dynamo_backend: 'no'  # or inductor, for torch.compile
mpirun_config:  # Accelerate takes launcher flags from any section
  quiet: true  # no traceback of the launcher's own below a recipe's message
