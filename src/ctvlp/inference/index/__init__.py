"""Indexing an archive, and searching it."""
