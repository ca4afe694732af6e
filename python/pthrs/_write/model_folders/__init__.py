"""Rewriting a folder of transformers, diffusers, PEFT or sentence-transformers as a whole."""
