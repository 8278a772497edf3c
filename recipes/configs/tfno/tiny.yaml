# A small model on a little generated data: 15 steps, offline, in seconds.
epochs: 3
batch_size: 8
model:
  n_modes: [8, 8]
  hidden_channels: 8
  n_layers: 2
data:
  generated_train_samples: 42
  generated_test_samples: 11
