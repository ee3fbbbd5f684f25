"""What autoscalers know of new nodes, and have been asked for."""
