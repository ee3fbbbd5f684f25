"""Tell a node autoscaler, in its own terms, which nodes to add and which to keep."""
