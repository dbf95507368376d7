"""Pure functions from trajectories to events, the six metrics, the guards and gain."""
