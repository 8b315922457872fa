"""The cache of resampled scans, and the workers that fill it."""
