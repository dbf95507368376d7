"""The status cards of a run's page."""
