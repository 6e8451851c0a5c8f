"""Quantisation to 8 bits, and its inverse."""
