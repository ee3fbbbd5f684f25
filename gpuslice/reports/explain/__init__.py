"""`explain`: where a pod or a workload would go, or why it waits."""
