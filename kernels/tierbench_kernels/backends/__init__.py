"""Each backend is a folder here; see `registry` for how they are found."""
