"""Predictions and diagnoses, of networks and of language models."""
