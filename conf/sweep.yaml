# A small search around the preset's choices, on the shots that `frnn demo` simulated.
# For your own shots:  frnn sweep conf/sweep.yaml data.source=shots.csv out=runs/my-sweep
out: runs/sweep
base:
  preset: auto    # chooses every key that is neither set nor swept

set:
  data.source: runs/demo/simulated.h5
  model.ensemble: 2
  training.epochs: 6

trials: 12
sampler: tpe      # or random, or grid
metric: both      # the mean of auc and strict_auc, on the validation shots
prune_after: 2    # epochs; null trains every trial to its end

space:
  optimiser.learning_rate: {low: 0.001, high: 0.05, log: true}
  model.width: [16, 24, 32]
  model.layers: {low: 1, high: 2}
  target.warning: {low: 0.1, high: 0.5}
