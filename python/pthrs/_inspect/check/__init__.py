"""Finding every pickle in a source, and what each would import. It starts at `inputs.check`."""
