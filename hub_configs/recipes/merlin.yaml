# Goes on training a converted Merlin with CLIP's loss: ctvlp train merlin --from DIR
extends: colipri
method: merlin
model:
  micro_batch_size: 4  # BatchNorm takes its statistics over these
