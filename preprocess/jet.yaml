# JET's signals as FRNN downloads them:  frnn preprocess ROOT recipe=jet --out jet.h5
# The files hold FRNN's causal shifts already, so no signal has a latency here.
# A valid range only marks what cannot be a measurement; max_age is FRNN's tolerance.
machine: jet
dt: 0.001
window: {signal: ip, threshold: 1.0e5}

signals:
  q95: {valid: [-100, 100], max_age: 0.03}
  li: {valid: [0, 20]}
  ip: {unit: A, absolute: true, valid: [0, 1.0e7]}
  energy:
  lm:
  dens: {valid: [0, null]}
  pradcore:
  pradedge:
  pradtot: {unit: W}
  pin: {unit: W}
  energydt: {unit: W}
  etemp_profile: &profile {grid: {points: 64, start: 0, stop: 1}, valid: [0, null], max_age: 0.05}
  edens_profile: *profile
