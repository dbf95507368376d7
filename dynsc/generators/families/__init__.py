"""One module per model family. To add a model family, see docs/models.md."""
