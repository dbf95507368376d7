"""Recipe schemas and their loader. This package imports no torch."""
