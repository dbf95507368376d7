"""HTTP protocols, one module each."""
