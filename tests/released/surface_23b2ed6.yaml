# Every command of 23b2ed6 with its flags, and every configuration key with its default.
# Later versions may have more. Never edit it to suit one.
commands:
  demo: --out
  simulate: --shots --out --machine --seed --dt --profiles --no-profiles
  preprocess: --out
  inspect: --write-recipe --json
  audit: --json
  convert: --out
  train: ''
  predict: --out
  evaluate: --report --json
  replay: --shot --json
  export: --out --format --name --machine --delay
  control: --json
  crossval: --folds --seeds --json
  compare: --out --json
  explain: --shot --out
  sweep: --json
  slurm: --site --out --submit
  doctor: --json
  fetch mast: --shots --out --signals --url
  bench step: --type --layers --width --batch --length --precision --loop --profiles --no-profiles --json
  bench grid: --out --json
  bench scoring: --shots --steps --layers --width --json
  bench run: --shots --steps --epochs --layers --width --batch --store --json
  bench devices: --json
  bench precision: --shots --seeds --epochs --layers --width --json
  bench scaling: --parts --config --shots --target --ranks --launcher --latency --bandwidth --step-ms
    --workers --jobs --out --json
  bench preprocess: --shots --profiles --no-profiles --json
  bench latency: --layers --width --steps --json
training:
  out: runs/run
  seed: 0
  data.machine: null
  data.time_unit: null
  data.decimal: null
  data.columns.shot: shot
  data.columns.time: time
  data.columns.label: time_until_disrupt
  data.columns.machine: machine
  data.columns.date: date
  data.labels: []
  data.no_disruption_time: null
  data.quench: null
  data.unreadable: refuse
  data.source: null
  data.recipe: null
  data.dt: null
  data.signals: null
  data.adjust: {}
  data.window: null
  data.min_duration: 0.03
  data.max_missing: 1.0
  data.workers: null
  data.others: []
  data.profiles: true
  data.split.by: blocks
  data.split.validation: 0.2
  data.split.test: 0.2
  data.split.block: 10
  data.split.seed: null
  data.split.file: null
  data.split.fold: null
  data.split.test_machine: null
  data.split.few_shots: 0
  data.normaliser.type: robust
  data.normaliser.clip: null
  data.normaliser.window: 10
  data.normaliser.window_decay: 2.0
  data.normaliser.mark_missing: true
  model.type: lstm
  model.layers: 2
  model.width: 200
  model.dropout: 0.1
  model.forget_bias: 1.0
  model.ensemble: 1
  model.encoder.blocks: 3
  model.encoder.filters: 32
  model.encoder.width: 32
  model.options: {}
  model.baseline.samples: null
  model.baseline.differences:
  - 0.01
  - 0.03
  model.baseline.trees: 200
  model.baseline.neighbours: 100
  model.baseline.window: 0.032
  model.baseline.signal: null
  model.baseline.direction: null
  alarm.min_warning: 0.03
  alarm.max_warning: 1.024
  alarm.tune: false_alarms
  alarm.false_alarms: 0.05
  alarm.detection: 0.95
  alarm.confidence: 0.95
  alarm.miss_cost: 10.0
  alarm.persistence: 0.0
  alarm.hysteresis: 0.0
  alarm.arm_time: null
  alarm.arm_signal: null
  alarm.arm_level: null
  target.type: binary
  target.warning: 1.024
  target.horizons: []
  target.positive_weight: 1.0
  target.ignore_last: 0.0
  target.ranking_weight: 0.0
  target.early_weight: 0.5
  target.cause_weight: 0.0
  optimiser.type: adam
  optimiser.learning_rate: 0.002
  optimiser.decay: 0.97
  optimiser.anneal: null
  optimiser.scaling: sqrt
  optimiser.scaling_cap: 8.0
  optimiser.warmup: null
  optimiser.momentum: 0.9
  optimiser.clip: 1.0
  optimiser.weight_decay: 0.0
  training.epochs: 40
  training.patience: 8
  training.monitor: both
  training.batch: null
  training.length: 128
  training.precision: auto
  training.loop: auto
  training.device: auto
  training.checkpoint_seconds: 600.0
  training.memory_gb: null
  training.start_from: null
  training.balance: false
  training.hard_shots: 1.0
  training.noise: 0.0
  training.offset: 0.0
  training.signal_dropout: 0.0
  parallel.sync: average
  parallel.every: 1
  parallel.messages: fp32
  parallel.overlap: false
  parallel.staleness: 8
  data.staged: null
signal:
  aliases: []
  derive: null
  channel: null
  grid: null
  source_unit: null
  unit: null
  scale: 1.0
  absolute: false
  valid: [null, null]
  latency: 0.0
  max_age: null
  channels: null
  optional: false
  keep: true
control:
  out: runs/control
  seed: 0
  machine: large
  predictor: null
  predictor_shots: 1000
  limits.delay: 0.01
  limits.current_rate: 1.5
  limits.gas_rate: 10.0
  limits.heating_rate: 10.0
  limits.extra_current: 0.0
  limits.extra_gas: 0.0
  limits.extra_heating: 1.0
  reward.disruption: 4.0
  reward.extra_heating: 0.5
  policy.width: 64
  policy.sees_predictor: true
  policy.updates: 1400
  policy.plants: 512
  policy.learning_rate: 0.002
  tuning.rounds: 12
  tuning.candidates: 24
  tuning.shots: 256
  test.shots: 2000
  test.shifts: {}
shift:
  h_factor: 1.0
  fuelling: 1.0
  sputtering: 1.0
  peaking: 1.0
  density_limit: 1.0
  beta_limit: 1.0
  tearing_stability: 1.0
  locking_width: 1.0
  error_field: 1.0
  particle_time: 1.0
  cooling_time: 1.0
  resistive_time: 1.0
  wall_time: 1.0
site:
  nodes: 1
  gpus_per_node: null
  gres: gpu
  ranks_per_node: null
  cpus_per_gpu: 4
  cpus_per_rank: null
  memory: null
  constraint: null
  partition: null
  account: null
  time: 01:00:00
  warning: null
  restarts: 20
  sbatch: {}
  modules: []
  setup: []
  environment: {}
  python: null
  launcher: null
  stage: null
  array.tasks: 4
  array.at_once: null

sweep:
  sampler: tpe
  metric: both
  prune_after: 3
  seed: 0
  out: runs/sweep
  trials: null
  workers: null
range:
  log: false
  type: null
  points: null
# Sections that are null until given. A grid's points and a window's threshold have no default.
grid: {start: 0.0, stop: 1.0}
window: {signal: ip}
quench: {signal: null, flat: 0.9, lost: 0.2, within: 0.02}
