"""Computes bounds and estimates of a network's time. Nothing here runs a network."""
