"""Telling formats apart, and those that need nothing of a backend but its ranges and records."""
