"""Who is looking, and what the cluster lets them see."""
