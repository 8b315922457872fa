# SigLIP's objective on T3D's towers, sizes and schedule.
extends: t3d
method: ct_siglip
presets:  # the bias starts at the log-odds of a pair in the batch; the authors' -10 suits batches of thousands
  small:
    model: {initial_bias: -2.7}
  nodules:
    model: {initial_bias: -3.4}
