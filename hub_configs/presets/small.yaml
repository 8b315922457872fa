# Whole scans, in minutes on two CPU cores.
towers: {text: sentence-transformers/all-MiniLM-L6-v2, vision: null}
model:
  vision_config: {model_type: ct_resnet, depth: 18, width: 0.25, stem_kernel: 5}
  text_config: {num_hidden_layers: 2, hidden_dropout_prob: 0.0, attention_probs_dropout_prob: 0.0}
  text_pooling: mean
  projection_dim: 128
  micro_batch_size: null
  standardize_features: true
  freeze_word_embeddings: true
  loss_terms: {concepts: {weight: 12.0, overlap_weight: 0.06, per_batch: 36}}
processor:
  size: {depth: 32, height: 48, width: 48}
  max_text_length: 128
  augmentation: {shift: 0.02, sentence_dropout: 0.3}
training:
  global_batch_size: 16
  max_steps: 400
  learning_rate: 1.0e-3
  text_learning_rate: 5.0e-4
  warmup_steps: 0.05
  weight_decay: 0.05
  max_grad_norm: 1.0
  lr_scheduler_type: cosine
  save_steps: 0.34
