"""Video generators: one module per model family, behind one protocol."""
