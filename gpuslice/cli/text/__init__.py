"""The reports as lines of text, one module for each command."""
