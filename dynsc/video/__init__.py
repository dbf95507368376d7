"""Decoding and encoding. Frames are RGB uint8 (T, H, W, 3), with times in seconds."""
