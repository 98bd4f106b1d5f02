"""Reads this machine's processor, topology, resource limits, load and sensors."""
