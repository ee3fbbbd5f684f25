"""Cards that leave the slice pool to be time-sliced, shared by MPS or cut into MIG instances."""
