"""The books: nodes, pods, gangs and every promise."""
