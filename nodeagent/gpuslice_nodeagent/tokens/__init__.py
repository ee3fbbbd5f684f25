"""One budget for a container's CPU and GPU together, divided by its load."""
