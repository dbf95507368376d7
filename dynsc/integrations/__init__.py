"""Reward functions for other RL loops. They call a reward server, and import no torch."""
