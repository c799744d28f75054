# Real MAST shots, every 5 ms. docs/results.md describes the table and gives the scores.
out: runs/mast

data:
  machine: mast

model:
  type: lstm
  layers: 2
  width: 48

target:
  type: binary
  warning: 0.15

optimiser:
  learning_rate: 0.003

training:
  epochs: 40
  batch: 16
  length: 64

alarm:
  min_warning: 0.030
  max_warning: 0.200
