"""`status`: who has what of each card and team."""
