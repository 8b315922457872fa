# The paper's sizes, with ctvlp's additions on.
model:
  loss_terms: {concepts: {weight: 4.0, overlap_weight: 0.03, per_batch: 64}}
processor:
  augmentation: {shift: 0.04, intensity_shift: 20, sentence_dropout: 0.1}
