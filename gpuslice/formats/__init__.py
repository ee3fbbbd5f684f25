"""The YAML and CSV files that people write."""
