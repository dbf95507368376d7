"""Self-contained HTML reports, plots and annotated videos."""
