# A predictor for real MAST shots, with physical ratios and its keys set by hand.
#   frnn train conf/mast.yaml data.source=shots.parquet
out: runs/mast

alarm:
  min_warning: 0.030
  max_warning: 0.200

model:
  type: lstm
  layers: 1
  width: 32
  dropout: 0
  forget_bias: -4 # on a few hundred shots, a long memory learns to recognise experiments
  ensemble: 8

target:
  type: binary
  warning: 0.15
  ignore_last: 0.03
  ranking_weight: 1

optimiser:
  learning_rate: 0.005
  decay: 1
  anneal: 30
  weight_decay: 0.3

training:
  epochs: 30
  monitor: last # the validation shots are too few to pick an epoch by
  batch: 16
  length: 160
  offset: 0.35

data:
  machine: mast
  split: {validation: 0.12}
  normaliser: {type: quantile, mark_missing: false}
  signals:
    ip: {absolute: true}
    n_e:
    n_greenwald:
    p_rad:
    p_nbi:
    beta_n:
    beta_p:
    beta_t:
    q95:
    q0:
    li:
    wmhd:
    kappa:
    a_minor:
    tritop:
    tribot:
    # How fast each changes
    d_ip: {derive: {op: difference, of: ip, over: 0.02}}
    d_n_e: {derive: {op: difference, of: n_e, over: 0.02}}
    d_n_greenwald: {derive: {op: difference, of: n_greenwald, over: 0.02}}
    d_p_rad: {derive: {op: difference, of: p_rad, over: 0.02}}
    d_p_nbi: {derive: {op: difference, of: p_nbi, over: 0.02}}
    d_beta_n: {derive: {op: difference, of: beta_n, over: 0.02}}
    d_beta_p: {derive: {op: difference, of: beta_p, over: 0.02}}
    d_beta_t: {derive: {op: difference, of: beta_t, over: 0.02}}
    d_q95: {derive: {op: difference, of: q95, over: 0.02}}
    d_q0: {derive: {op: difference, of: q0, over: 0.02}}
    d_li: {derive: {op: difference, of: li, over: 0.02}}
    d_wmhd: {derive: {op: difference, of: wmhd, over: 0.02}}
    d_kappa: {derive: {op: difference, of: kappa, over: 0.02}}
    d_a_minor: {derive: {op: difference, of: a_minor, over: 0.02}}
    d_tritop: {derive: {op: difference, of: tritop, over: 0.02}}
    d_tribot: {derive: {op: difference, of: tribot, over: 0.02}}
    # Physical ratios. The last, q95 ip / a^2, follows the toroidal field and the shaping.
    greenwald: {derive: {op: ratio, of: [n_e, n_greenwald]}}
    cooling: {derive: {op: ratio, of: [p_rad, wmhd]}}
    beta_li: {derive: {op: ratio, of: [beta_n, li]}}
    shear: {derive: {op: ratio, of: [q95, q0]}}
    rad_n_e: {derive: {op: ratio, of: [p_rad, n_e]}}
    wmhd_ip: {derive: {op: ratio, of: [wmhd, ip]}}
    asymmetry: {derive: {op: ratio, of: [tritop, tribot]}}
    field: {derive: {op: ratio, of: [q95_ip, area]}}
    q95_ip: {derive: {op: product, of: [q95, ip]}, keep: false}
    area: {derive: {op: product, of: [a_minor, a_minor]}, keep: false}
    # And how fast those change
    d_greenwald: {derive: {op: difference, of: greenwald, over: 0.03}}
    d_cooling: {derive: {op: difference, of: cooling, over: 0.03}}
    d_beta_li: {derive: {op: difference, of: beta_li, over: 0.03}}
    d_shear: {derive: {op: difference, of: shear, over: 0.03}}
    d_rad_n_e: {derive: {op: difference, of: rad_n_e, over: 0.03}}
    d_wmhd_ip: {derive: {op: difference, of: wmhd_ip, over: 0.03}}
    d_asymmetry: {derive: {op: difference, of: asymmetry, over: 0.03}}
    d_field: {derive: {op: difference, of: field, over: 0.03}}
