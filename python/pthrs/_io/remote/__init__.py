"""Sources and folders at URLs."""
