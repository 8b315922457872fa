"""Cards, publishing, and bundles for machines with no network."""
