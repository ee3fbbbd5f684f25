"""The node's pods, and which of their containers the kubelet is asking about."""
