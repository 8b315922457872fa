extends: clip
method: ct_margin
model:
  margin: 0.1
