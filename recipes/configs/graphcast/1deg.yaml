# The published 1-degree size (GraphCast_small). Give ERA5 on that grid with --data.path.
epochs: 100
batch_size: 32
micro_batch_size: 1
warmup_steps: 1000
mixed_precision: bf16
model:
  latent_size: 512
  gnn_msg_steps: 16
  mesh_size: 5
data:
  workers: 4
  levels: [50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000]
  variables:
    - 2m_temperature
    - mean_sea_level_pressure
    - 10m_u_component_of_wind
    - 10m_v_component_of_wind
    - total_precipitation_6hr
    - temperature
    - geopotential
    - u_component_of_wind
    - v_component_of_wind
    - vertical_velocity
    - specific_humidity
    - geopotential_at_surface
    - land_sea_mask
