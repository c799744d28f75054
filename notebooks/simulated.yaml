# The small network that the notebooks share, on simulated shots.
out: work/lstm
data: {source: work/large.h5, profiles: false}
model: {type: lstm, layers: 1, width: 24}
target: {warning: 0.25}
optimiser: {learning_rate: 0.015, decay: 0.85}
training: {epochs: 10, batch: 16, length: 64}
