"""Association of detections into tracks."""
