"""Appearances, disappearances and mutations. Start at `event_detection.detect_events`."""
