"""The commands that work on manifests."""
