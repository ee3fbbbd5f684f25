"""What each team has, what of that is borrowed, and who is next."""
