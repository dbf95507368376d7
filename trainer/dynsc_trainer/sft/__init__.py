"""Supervised stages."""
