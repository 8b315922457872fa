# Lesion crops at their native scale, in minutes on two CPU cores.
towers: {text: sentence-transformers/all-MiniLM-L6-v2, vision: null}
model:
  vision_config: {model_type: ct_resnet, depth: 18, width: 0.25, stem_kernel: 3, max_pool: false}
  text_config: {num_hidden_layers: 2, hidden_dropout_prob: 0.0, attention_probs_dropout_prob: 0.0}
  text_pooling: mean
  projection_dim: 128
  micro_batch_size: null
  standardize_features: true
  freeze_word_embeddings: true
  loss_terms: {concepts: {weight: 4.0}}
processor:
  size: {depth: 16, height: 32, width: 32}
  spacing: {depth: 1.2, height: 0.75, width: 0.75}
  max_text_length: 128
  augmentation: {flip_left_right: 0.5, reorient: 1.0, shift: 0.05, sentence_dropout: 0.1}
training:
  global_batch_size: 32
  max_steps: 350
  learning_rate: 1.0e-3
  text_learning_rate: 3.0e-4
  warmup_steps: 0.05
  weight_decay: 0.05
  max_grad_norm: 1.0
  lr_scheduler_type: cosine
  save_steps: 0.34
