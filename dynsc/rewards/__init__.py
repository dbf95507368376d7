"""From metrics to a reward."""
