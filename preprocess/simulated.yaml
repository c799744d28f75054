# Simulated shots of either machine, as ratios that do not depend on its size:
#   frnn simulate --shots 1000 --out shots.h5
#   frnn preprocess shots.h5 recipe=simulated --out ratios.h5
signals:
  q95:
  li:
  radiated_fraction: {derive: {op: ratio, of: [pradtot, pin]}, valid: [-10, 100]}
  energy_growth: {derive: {op: ratio, of: [energydt, energy]}, valid: [-1e3, 1e3]}
  # These three are dimensionless but for factors of the machine's size and field, which the
  # normaliser's statistics for each machine take out.
  density_per_current: {derive: {op: ratio, of: [dens, ip]}}
  mode_per_current: {derive: {op: ratio, of: [lm, ip]}}
  energy_per_current: {derive: {op: ratio, of: [energy, ip]}}
