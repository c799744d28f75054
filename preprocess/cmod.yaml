# Alcator C-Mod, from DisruptionPy's CSV or netCDF. The disruption is the current quench.
#
#   frnn preprocess FILE recipe=cmod --out cmod.h5
#
# The time step is left to the data's ordinary one. Do not set a finer one: rows are denser just
# before disruptions, and a grid that resolved them would give the label away.
machine: cmod
window: {signal: ip, threshold: 1.0e+5}

signals:
  ip: {unit: A, absolute: true, valid: [null, 2.5e+6]}
  n_e: {unit: m^-3, valid: [1.0e+18, 1.0e+21]}
  # A failed reconstruction gives zeros.
  li: {valid: [0.2, 5]}
  kappa: {valid: [0.8, 2.2]}
  # Early in a shot the reconstructed energy is often a little below zero.
  wmhd: {unit: J, valid: [-5.0e+4, 3.0e+5]}
