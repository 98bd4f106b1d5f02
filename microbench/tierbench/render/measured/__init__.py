"""What a run measured: roofs, kernels, layers and networks, here or imported."""
