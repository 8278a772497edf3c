# A few months of ERA5 at 2.5 degrees, in minutes on two cores. Give the files with --data.path.
epochs: 24
batch_size: 2
lr: 4e-3
warmup_steps: 40
model:
  latent_size: 32
  gnn_msg_steps: 4
  mesh_size: 4
data:
  variable_weights:
    mean_sea_level_pressure: 5  # the published 0.1 would leave a small model to fit noisier fields
