"""What every server needs: logs, HTTP, signals and work queues."""
