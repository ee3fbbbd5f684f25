"""The cards of this node, real or simulated."""
