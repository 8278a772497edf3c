# A small ResNet on a few generated images: 15 steps, offline, in seconds.
epochs: 3
batch_size: 32
lr: 0.02
model:
  name: resnet18
  layers: [1, 1, 1, 1]
  width: 8
data:
  generated_train_samples: 160
