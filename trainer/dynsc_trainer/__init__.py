"""The trainer, which owns all of a run's state."""
