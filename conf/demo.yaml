# A small LSTM with its keys set by hand, for simulated shots. A laptop fits it in under a minute.
# For your own shots, let the preset choose instead:  frnn train shots.csv out=runs/mine
out: runs/demo

data:
  profiles: false

model:
  type: lstm
  layers: 2
  width: 32

target:
  warning: 0.25

optimiser:
  learning_rate: 0.01
  decay: 0.9

training:
  epochs: 15
  batch: 32
  length: 64
