# Spectrum. Its paper states no tower, size or rate, so these are T3D's.
extends: t3d
method: spectrum
presets:
  full:
    data: {sampler: shared_finding}
