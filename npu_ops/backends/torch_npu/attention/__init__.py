"""Attention through the vendor's operators."""
