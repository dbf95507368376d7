"""Rollout workers: they sample videos from a published policy and have them scored."""
