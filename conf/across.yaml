# Train on one machine and test on another, on what MAST and C-Mod both have, free of their size.
#   frnn train conf/across.yaml data.source=mast.h5 data.others=cmod.h5 data.split.test_machine=cmod
out: runs/across

alarm:
  min_warning: 0.030
  max_warning: 0.200

model: {layers: 1, width: 32, dropout: 0, forget_bias: -4, ensemble: 4}
target: {warning: 0.15, ranking_weight: 1}
optimiser: {learning_rate: 0.005, decay: 1, anneal: 30, weight_decay: 0.3}
training: {epochs: 30, monitor: last, batch: 8, length: 128, offset: 0.35}

data:
  dt: 0.02 # C-Mod's ordinary step
  normaliser: {type: quantile, mark_missing: false}
  signals:
    li:
    kappa:
    li_change: {derive: {op: difference, of: li, over: 0.02}}
    kappa_change: {derive: {op: difference, of: kappa, over: 0.02}}
    # Growth rates
    ip_growth: {derive: {op: ratio, of: [ip_change, ip]}}
    n_e_growth: {derive: {op: ratio, of: [n_e_change, n_e]}}
    wmhd_growth: {derive: {op: ratio, of: [wmhd_change, wmhd]}}
    ip_change: {derive: {op: difference, of: ip, over: 0.02}, keep: false}
    n_e_change: {derive: {op: difference, of: n_e, over: 0.02}, keep: false}
    wmhd_change: {derive: {op: difference, of: wmhd, over: 0.02}, keep: false}
