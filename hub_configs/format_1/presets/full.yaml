# The paper's sizes, with ctvlp's additions on.
model:
  statement_weight: 1.0
processor:
  augmentation: {shift: 0.04, intensity_shift: 20, sentence_dropout: 0.1}
