"""Changes to a checkpoint's lossless graph, and what a writer must know about that graph."""
