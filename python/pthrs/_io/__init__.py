"""Bytes, wherever they are: sources and folders."""
