# How many bytes does each gradient compression save, and at what cost in accuracy?
recipe: recipes/mnist.py
set:
  backend: ddp
  processes: 2
  epochs: 3
grid:
  compression: [none, fp16, bf16, powersgd, powersgd_fp16, batched_powersgd_fp16]
