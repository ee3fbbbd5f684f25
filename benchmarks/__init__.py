"""Measurements of packing, speed and memory. Run each as `python -m benchmarks.NAME`."""
