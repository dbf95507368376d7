"""From a directory or a table of videos to captioned clips of one shape, independent of any model."""
