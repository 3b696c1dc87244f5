"""Runs a program on real arrays: parts, checkpoints, offloading, and the sums of gradients with their check."""
