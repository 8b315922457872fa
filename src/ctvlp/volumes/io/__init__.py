"""Readers for each format of scan."""
