# Does CD-GraB's order beat a random one by more than the spread over seeds?
# It downloads WikiText-2. To try it offline, add --config recipes/configs/lstm/tiny.yaml.
recipe: recipes/lstm.py
set:
  backend: ddp
  processes: 2
grid:
  sorter: [D-RR, CD-GraB]
  seed: [0, 1, 2]
