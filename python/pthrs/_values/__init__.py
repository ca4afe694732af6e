"""From a graph to the values that were saved."""
