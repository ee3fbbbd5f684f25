"""Finds a node's GPUs, publishes them, and hands slices of them to containers."""
