"""Fractional GPU scheduling for Kubernetes. Use the command: every module is private."""
