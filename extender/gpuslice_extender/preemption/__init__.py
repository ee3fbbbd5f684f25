"""Making room for an urgent pod, and keeping that room for it."""
