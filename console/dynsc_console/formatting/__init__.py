"""Terminal and file output of API results."""
