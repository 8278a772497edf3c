# What does mixed precision gain the ResNet, and does its accuracy hold?
# It downloads CIFAR-10. To try it offline, add --config recipes/configs/resnet/tiny.yaml.
recipe: recipes/resnet.py
config: recipes/configs/resnet/cpu.yaml
set:
  epochs: 3
grid:
  mixed_precision: [null, bf16, fp16]  # null is float32. fp16 is slow on most CPUs
