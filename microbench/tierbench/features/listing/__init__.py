"""`backends` lists the backends, and `inspect` counts a network's work. Neither measures anything."""
