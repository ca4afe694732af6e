"""Looking at the values of whole checkpoints."""
