"""Partitioning on demand: plans for the pods that wait for a MIG instance or an MPS share."""
