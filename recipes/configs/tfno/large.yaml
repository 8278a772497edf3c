# The model that needs sharding: 469 million real parameters, 7.5 GB with gradients and Adam's state.
epochs: 100
batch_size: 10
mixed_precision: bf16  # on a CPU without bf16 units, pass --mixed_precision null
tf32: true  # for the spectral convolutions, which stay in float32
model:
  n_modes: [64, 64]
  hidden_channels: 256
  projection_channel_ratio: 2  # 512 channels
  rank: 0.42
