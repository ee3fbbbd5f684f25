"""`top` and `usage`: what slices use, now and over a period."""
