"""Give free room to single pods."""
