"""Measures what each container really uses, and acts on what it finds."""
