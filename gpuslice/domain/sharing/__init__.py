"""Sharing a card in other ways than slices: time-slicing, MPS and MIG."""
