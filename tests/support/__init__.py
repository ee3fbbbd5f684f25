"""What the tests share: a real control plane, a real node, and ways to wait for them."""
