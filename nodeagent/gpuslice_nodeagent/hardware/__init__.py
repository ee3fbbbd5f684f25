"""The cards of this node: where they are read from, and how they change."""
