"""Attention over selected keys, or over a whole cached sequence."""
