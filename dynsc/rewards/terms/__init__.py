"""Reward terms, one module each."""
