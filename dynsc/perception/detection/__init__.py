"""Per-frame detection and embedding."""
