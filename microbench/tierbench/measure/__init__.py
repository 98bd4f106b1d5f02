"""Times kernels, networks and roof probes in worker processes, in a way that tolerates other load."""
