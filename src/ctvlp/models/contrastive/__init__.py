"""What every method shares: two towers, the forward pass, the processor and the statement loss."""
