"""The exchange over Redis Streams."""
