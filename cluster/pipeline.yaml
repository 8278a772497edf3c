# The DeepSpeed pipeline engine: each rank holds a stage of the layers. For GraphCast.
# Launch it on every machine, with --machine_rank 0, 1, ...
distributed_type: DEEPSPEED
num_machines: 2
num_processes: 8  # over all machines
main_process_ip: node0  # the name or address of machine 0
main_process_port: 29500
deepspeed_config:
  deepspeed_config_file: ds_configs/pipeline.json
  deepspeed_multinode_launcher: standard  # a launcher on each machine, with no ssh
# mixed_precision: bf16  # or fp16; without this line, float32
dynamo_backend: 'no'  # or inductor, for torch.compile
mpirun_config:  # Accelerate takes launcher flags from any section
  quiet: true  # no traceback of the launcher's own below a recipe's message
