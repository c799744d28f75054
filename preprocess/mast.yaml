# MAST, from FAIR-MAST level 2 in today's schema or that of 2024, or from a table of these names.
#
#   frnn preprocess FOLDER recipe=mast quench=true --out mast.h5
#
# Valid ranges remove failed measurements and fits, and leave room for a plasma in trouble.
# Equilibrium signals are offline reconstructions, which a control system would not have.
machine: mast
dt: 0.005 # the step of the equilibrium reconstruction
window: {signal: ip, threshold: 5.0e+4}

signals:
  ip:
    aliases: [summary/ip, summary/plasma_current]
    unit: A
    absolute: true
    valid: [null, 2.0e+6]
  n_e:
    aliases: [summary/line_average_n_e, summary/line_averaged_density]
    unit: m^-3
    valid: [1.0e+17, 3.0e+20]
  n_greenwald:
    aliases: summary/greenwald_density
    unit: m^-3
    valid: [1.0e+18, 5.0e+20]
    optional: true # not in the 2024 schema
  p_rad:
    aliases: summary/power_radiated
    unit: W
    valid: [-1.0e+5, 2.0e+7]
    optional: true # not in the 2024 schema
  p_nbi:
    aliases: [summary/power_nbi, summary/total_power]
    unit: W
    valid: [-1.0e+5, 1.0e+7]
  beta_n:
    aliases: [equilibrium/beta_tor_normal, equilibrium/beta_normal]
    source_unit: "% m T/MA" # the archive says "T"
    valid: [-2, 10]
  beta_p: {aliases: equilibrium/beta_pol, valid: [-1, 5]}
  beta_t: {aliases: equilibrium/beta_tor, source_unit: "%", valid: [-5, 50]}
  q95: {aliases: equilibrium/q95, absolute: true, valid: [1, 50]}
  q0: {aliases: equilibrium/q_axis, absolute: true, valid: [0.1, 50]}
  li: {aliases: equilibrium/li, valid: [0.1, 5]}
  wmhd:
    aliases: [equilibrium/wmhd, equilibrium/whmd] # misspelt in earlier releases
    unit: J
    valid: [0, 1.0e+6]
  kappa: {aliases: equilibrium/elongation, valid: [0.8, 3.5]}
  a_minor: {aliases: equilibrium/minor_radius, unit: m, valid: [0.1, 1]}
  tritop: {aliases: equilibrium/triangularity_upper, valid: [-1, 1]}
  tribot: {aliases: equilibrium/triangularity_lower, valid: [-1, 1]}
  # Thomson scattering, over major radius in metres.
  te_profile:
    aliases: [thomson_scattering/t_e, thomson_scattering/te]
    unit: eV
    valid: [0, 1.0e+4]
    grid: {points: 24, start: 0.3, stop: 1.45}
    optional: true
  ne_profile:
    aliases: [thomson_scattering/n_e, thomson_scattering/ne]
    unit: m^-3
    valid: [0, 3.0e+20]
    grid: {points: 24, start: 0.3, stop: 1.45}
    optional: true
