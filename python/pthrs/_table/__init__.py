"""Plain data: what a checkpoint holds, and what is to be read from it."""
