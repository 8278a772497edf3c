# What do pipeline stages gain GraphCast in speed and memory? The losses must agree.
recipe: recipes/graphcast.py
set:
  backend: pipeline
  epochs: 1
  micro_batch_size: 1
include:
  - {backend: single}
  - {processes: 2, pipeline_stages: 1}  # two replicas
  - {processes: 2, pipeline_stages: 2}
  - {processes: 4, pipeline_stages: 4}
