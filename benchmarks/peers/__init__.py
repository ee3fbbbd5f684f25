"""gpuslice, HAMi and KAI on the same work. docs/comparison.md has the method and the figures."""
