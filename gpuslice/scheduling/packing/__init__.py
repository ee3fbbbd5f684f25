"""Placement over all nodes at once, in arrays, and the default policy."""
