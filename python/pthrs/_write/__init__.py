"""Writing checkpoints: tensors, then a plan of shards, then each file's layout, then its bytes."""
