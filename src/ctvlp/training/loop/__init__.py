"""The `Trainer` of `ctvlp train`, on any number of processes."""
