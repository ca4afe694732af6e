"""The saved object as a graph of inert nodes: naming, walking, editing and pickling it."""
