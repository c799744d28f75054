# FRNN's keys that are only renamed, with a warning where the meaning has changed.
renamed:
  data.dt: {to: data.dt}
  data.norm_stat_range: {to: data.normaliser.clip}
  data.window_size: {to: data.normaliser.window}
  data.window_decay:
    to: data.normaliser.window_decay
    warning: the newest sample weighs most, where in FRNN the oldest did
  data.normalizer:
    to: data.normaliser.type
    choices: {var: var, meanvar: meanvar, averagevar: averagevar, minmax: minmax}
    warning: statistics come from the training shots alone, and q95 is scaled like the rest
  data.floatx:
    to: training.precision
    choices: {float32: fp32, float16: fp16}
  target:
    to: target.type
    choices: {hinge: hinge, maxhinge: maxhinge, binary: binary, ttd: ttd, ttdinv: ttdinv,
              ttdlinear: ttdlinear}
    warning: only the ttd targets differ, by measuring time in units of the warning time
  data.equalize_classes:
    to: training.balance
    warning: shots are weighted, where FRNN drew them again
  training.ranking_difficulty_fac:
    to: training.hard_shots
    warning: shots are weighted, where FRNN drew them again
  model.num_conv_layers: {to: model.encoder.blocks}
  model.num_conv_filters:
    to: model.encoder.filters
    warning: every convolution is followed by a ReLU
  model.rnn_type:
    to: model.type
    choices: {LSTM: lstm, CuDNNLSTM: lstm}
  model.rnn_size: {to: model.width}
  model.rnn_layers: {to: model.layers}
  model.length: {to: training.length}
  model.dropout_prob:
    to: model.dropout
    warning: there is no dropout on the recurrent state
  model.optimizer:
    to: optimiser.type
    choices: {adam: adam, sgd: sgd, momentum_sgd: sgd}
  model.lr:
    to: optimiser.learning_rate
    warning: >-
      FRNN fed one optimiser's steps to a second, at this rate, and here there is only one;
      tune it again, starting from the default of 0.002
  model.lr_decay: {to: optimiser.decay}
  model.clipnorm:
    to: optimiser.clip
    warning: it bounds the norm of all gradients together
  training.batch_size: {to: training.batch}
  training.num_epochs:
    to: training.epochs
    warning: an epoch shows each shot once, however many ranks there are
  callbacks.patience: {to: training.patience}
  callbacks.monitor:
    to: training.monitor
    choices: {val_roc: auc, val_loss: loss}

# The rest, by the reason why they are dropped. A section stands for all its keys.
dropped:
  no effect in FRNN either:
    [data.current_index, data.plotting, data.current_thresh, data.current_end_thresh, model.skip,
     training.as_array_of_shots, training.data_parallel, training.use_mock_data]
  the launcher and the environment decide this:
    [num_gpus, env, paths.executable, paths.shallow_executable, model.backend]
  everything that a run writes goes to `out`:
    [paths.tensorboard_save_path, fs_path_output, user_subdir_output, training.hyperparam_tuning,
     callbacks.write_grads, callbacks.metrics]
  test shots never join training:
    [data.bleed_in, data.bleed_in_repeat_fac, data.bleed_in_remove_from_test,
     data.bleed_in_equalize_sets]
  see training.noise and training.signal_dropout, which treat all signals alike:
    [data.signal_to_augment, data.augmentation_mode, data.augment_during_training, training.noise]
  a run makes its own store and statistics: [data.recompute, data.recompute_normalization]
  every listed shot is used, once an epoch:
    [data.use_shots, training.num_batches_minimum]
  FRNN applied it under maxhinge alone; see target.positive_weight: [data.positive_example_penalty]
  no target looks further ahead than the warning time: [data.T_max]
  baselines have settings of their own, under model.baseline: [model.shallow_model]
  the tcn is shaped by model.layers, model.width and model.dropout:
    [model.kernel_size_temporal, model.tcn_layers, model.tcn_dropout, model.tcn_hidden,
     model.tcn_nbstacks, model.tcn_skip_connect, model.tcn_activation, model.tcn_batch_norm,
     model.tcn_pack_layers]
  the profiles' encoder has one design, with kernels of 3 and pools of 2:
    [model.size_conv_filters, model.pool_size, model.extra_dense_input, model.use_batch_norm,
     model.simple_conv]
  an L2 penalty is not the same as weight decay; see optimiser.weight_decay:
    [model.regularization, model.dense_regularization]
  the loss is scaled dynamically: [model.loss_scale_factor]
  all ranks train from the first step: [model.warmup_steps, training.batch_generator_warmup_steps]
  scores do not depend on how shots are cut or batched: [model.pred_length, model.pred_batch_size]
  the network always carries its state and scores every step:
    [model.stateful, model.return_sequences]
  it counted from each shot's own start; see alarm.arm_time: [model.ignore_timesteps]
  shots are packed end to end into batch rows:
    [training.max_patch_length, training.num_shots_at_once, training.use_process_generator]
  for timing, use `frnn bench`:
    [training.timeline_prof, training.step_limit, training.no_validation]
  it follows from the monitor: [callbacks.mode]
  test shots are scored once, after training: [callbacks.monitor_test, callbacks.monitor_times]
