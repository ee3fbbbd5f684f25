"""The Kubernetes API: transport, watches, and objects read into domain values."""
