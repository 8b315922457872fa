"""The commands that run a trained model."""
