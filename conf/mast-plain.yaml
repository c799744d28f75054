# A plain LSTM on the MAST signals as they are: the base of the other rows in docs/results.md.
out: runs/mast-plain

alarm:
  min_warning: 0.030
  max_warning: 0.200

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
  batch: 16
  length: 64

data:
  machine: mast
  split: {validation: 0.12}
  adjust:
    ip: {absolute: true}
