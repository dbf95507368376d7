"""Building the built-in generator: its training clips, its prompts and its untrained pipeline."""
