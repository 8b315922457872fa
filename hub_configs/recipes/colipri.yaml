# Goes on training a converted COLIPRI with CLIP's loss: ctvlp train colipri --from DIR
# The schedule is a cautious start, and is not the makers'.
method: colipri
model:
  micro_batch_size: 1
training:
  global_batch_size: 32
  num_train_epochs: 5
  learning_rate: 2.0e-5
  text_learning_rate: 1.0e-5
  weight_decay: 0.01
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  gradient_checkpointing: true
