"""A comparison of results files."""
