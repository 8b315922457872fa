# Report generation on any pretrained model: the projector alone, then with LoRA. Needs --from.
# Stage 1 runs at learning_rate, and stage 2 at text_learning_rate.
method: ct_reporter
towers: {text: Qwen/Qwen2.5-7B-Instruct}
model:
  token_grid: [4, 8, 8]
  lora_rank: 16
  projector_share: 0.25
training:
  global_batch_size: 16
  num_train_epochs: 4
  learning_rate: 1.0e-3
  text_learning_rate: 2.0e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  activation_checkpointing: true
presets:
  paper: {}
  full:
    model: {embedding_token: true, findings_first: true}
    processor: {augmentation: {shift: 0.04, intensity_shift: 20}}
  small:
    towers: {text: HuggingFaceTB/SmolLM2-135M-Instruct}
    model: &small_model
      text_config: {num_hidden_layers: 2}
      token_grid: [1, 1, 2]
      embedding_token: true
      embedding_offset: true
      findings_first: true
      lora_rank: 0
      embedding_stage: null
      limit_vocabulary: true
      projector_share: 0.02
    processor:
      prompt: Report.
      system_prompt: ""
      sort_sentences: true
      max_report_tokens: 256
      augmentation: {shift: 0.02}
    training:
      global_batch_size: 4
      max_steps: 900
      learning_rate: 1.0e-3
      text_learning_rate: 3.0e-3
      warmup_steps: 0.05
      weight_decay: 0.05
      activation_checkpointing: false
      save_steps: 0.34
  nodules:
    towers: {text: HuggingFaceTB/SmolLM2-135M-Instruct}
    model: *small_model
    processor:
      prompt: Report.
      system_prompt: ""
      sort_sentences: true
      max_report_tokens: 256
      augmentation: {flip_left_right: 0.5, reorient: 1.0, shift: 0.05}
    training:
      global_batch_size: 4
      max_steps: 500
      learning_rate: 1.0e-3
      text_learning_rate: 3.0e-3
      warmup_steps: 0.05
      weight_decay: 0.05
      activation_checkpointing: false
      save_steps: 0.34
