"""A proxy network, and its validation."""
