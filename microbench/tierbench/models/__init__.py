"""Reads or builds the workloads: networks, lists of GEMM and convolution shapes, and labelled data sets."""
