# Does CD-GraB's order beat a random one by more than the spread over seeds?
recipe: recipes/lstm.py
set:
  backend: ddp
  processes: 2
grid:
  sorter: [D-RR, CD-GraB]
  seed: [0, 1, 2]
