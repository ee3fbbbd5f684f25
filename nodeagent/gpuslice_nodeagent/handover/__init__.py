"""How a container gets its cards from the node's runtime."""
