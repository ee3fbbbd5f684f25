"""Hands each container the library that holds it to its slice."""
