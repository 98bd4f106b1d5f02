"""`diagnose`: explains a network's run time, from measurements or from a prediction."""
