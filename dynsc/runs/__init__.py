"""The run directory: its layout, its stored documents and their migrations."""
