"""Folders of one file for each rank of a training job, read as whole tensors."""
