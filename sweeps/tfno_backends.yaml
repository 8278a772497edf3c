# What do sharding and offload cost the TFNO? The losses must agree.
recipe: recipes/tfno.py
set:
  processes: 2
  epochs: 2  # 58 steps: short enough that rounding does not grow past the tolerance
grid:
  backend: [single, ddp, fsdp, fsdp_offload, zero1, zero2, zero3, zero3_offload]
