"""From manifests to datasets, and from their rows to batches."""
