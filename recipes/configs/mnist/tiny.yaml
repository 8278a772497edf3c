# A small model without dropout on a few generated images: 15 steps, offline, in seconds.
epochs: 3
lr: 0.001  # so low that rounding does not grow: backends agree to the last step
model:
  channels: [8, 16]
  hidden: 32
  conv_dropout: 0.0
  linear_dropout: 0.0
data:
  generated_train_samples: 320
