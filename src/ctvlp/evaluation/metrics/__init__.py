"""Metrics of scores and of vectors, with their intervals."""
