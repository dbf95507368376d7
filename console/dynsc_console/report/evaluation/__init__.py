"""The HTML report of `dynsc evaluate`."""
