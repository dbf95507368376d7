"""Video to trajectories: `detection`, then `tracking`, then `events`, with the models in `backends`."""
