# What `frnn bench scaling` trains unless it is given a configuration: a network that one core
# fits in under a minute, with the default optimiser, whose warm-up and cap are on trial.
data:
  split: {test: 0}
model: {layers: 2, width: 32}
target: {warning: 0.25}
training: {epochs: 20, length: 32}
