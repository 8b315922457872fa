"""Synthetic chest phantoms, and a first model trained on them."""
