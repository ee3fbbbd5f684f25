"""The scheduling core: it has state, but no I/O and no clock."""
