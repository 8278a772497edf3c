# A small model on a little simulated weather: 16 steps, offline, in seconds.
epochs: 2
batch_size: 4
lr: 3e-3
warmup_steps: 2
test_steps: 2
model:
  latent_size: 16
  gnn_msg_steps: 2
  mesh_size: 1
data:
  generated_lat_points: 13
  generated_steps: 41
