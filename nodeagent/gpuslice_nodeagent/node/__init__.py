"""The agent's own Node, its files on that node, and values that several loops follow."""
