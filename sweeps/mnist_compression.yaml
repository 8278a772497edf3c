# How many bytes does each gradient compression save, and at what cost in accuracy?
# It downloads MNIST. To try it offline, add --config recipes/configs/mnist/tiny.yaml.
recipe: recipes/mnist.py
set:
  backend: ddp
  processes: 2
  epochs: 3
grid:
  compression: [none, fp16, bf16, powersgd, powersgd_fp16, batched_powersgd_fp16]
