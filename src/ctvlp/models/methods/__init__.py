"""The pretraining methods, a folder each."""
