"""Findings first: linear layers decide each finding, and the language model then writes from that list."""
