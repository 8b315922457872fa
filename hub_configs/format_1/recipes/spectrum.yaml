# Spectrum. Its paper states no tower, size or rate, so these are T3D's.
extends: t3d
method: spectrum
presets:
  nodules:  # a lesion's size is easy to order, so equal weights do not collapse here
    model: {delta_weight: 1.0, direction_weight: 1.0, direction_margin: 0.2}
  full:
    data: {sampler: shared_finding}
