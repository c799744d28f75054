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
  # Taken where the export has them.
  ip_error: {unit: A, optional: true}
  greenwald_fraction: {valid: [0, 3], optional: true}
  q95: {valid: [1, 50], optional: true}
  beta_p: {valid: [-1, 3], optional: true}
  n_equal_1_normalized: {valid: [0, 0.1], optional: true}
  radiated_fraction: {valid: [0, 50], optional: true}
  v_loop: {unit: V, valid: [-200, 200], optional: true}
  lower_gap: {unit: m, valid: [0, 0.5], optional: true}
  z_error: {unit: m, valid: [-1, 1], optional: true}
