# A ten-layer ResNet for a laptop and a few thousand images.
epochs: 20
batch_size: 64
lr: 0.1
weight_decay: 2.0e-3
cutout: 0
model:
  name: resnet18
  layers: [1, 1, 1, 1]
  width: 24
