"""`dynsc dashboard`: a live, read-only view of run directories. It starts without torch."""
