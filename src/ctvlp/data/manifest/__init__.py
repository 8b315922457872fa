"""What a manifest's columns mean: patients, splits, findings and masks."""
