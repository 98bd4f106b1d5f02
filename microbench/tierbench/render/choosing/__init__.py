"""Many devices or designs at once: the catalogue, a fleet, a scorecard, the overlay's sweep."""
