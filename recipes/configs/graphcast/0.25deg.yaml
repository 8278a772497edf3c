# The published 0.25-degree size. Give ERA5 on that grid with --data.path.
epochs: 100
batch_size: 32
micro_batch_size: 1
warmup_steps: 1000
mixed_precision: bf16
model:
  latent_size: 512
  gnn_msg_steps: 16
  mesh_size: 6
data:
  workers: 4
  levels: [1, 2, 3, 5, 7, 10, 20, 30, 50, 70, 100, 125, 150, 175, 200, 225, 250, 300, 350, 400, 450, 500, 550, 600, 650,
    700, 750, 775, 800, 825, 850, 875, 900, 925, 950, 975, 1000]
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
