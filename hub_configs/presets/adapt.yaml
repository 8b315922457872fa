# Adapts the model of --from to your scans and reports, on one 24 GB GPU. The model keeps its grid and its loss.
model:
  micro_batch_size: 2
training:
  freeze_early_layers: 0.5
  freeze_batch_norm: true  # a micro-batch is too small to give statistics
  compare_with_start: true
  activation_checkpointing: true
  global_batch_size: 32
  num_train_epochs: 5
  learning_rate: 5.0e-5
  text_learning_rate: 2.0e-5
  weight_decay: 0.01
  max_grad_norm: 1.0
  lr_scheduler_type: cosine
  warmup_steps: 0.1
