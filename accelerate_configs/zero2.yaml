# DeepSpeed ZeRO-2: optimizer state and gradients are sharded.
distributed_type: DEEPSPEED
num_processes: auto  # one rank a GPU, else one a core
deepspeed_config:
  deepspeed_config_file: ds_configs/zero2.json
# mixed_precision: bf16  # or fp16; without this line, float32
dynamo_backend: 'no'  # or inductor, for torch.compile
mpirun_config:  # Accelerate takes launcher flags from any section
  quiet: true  # no traceback of the launcher's own below a recipe's message
