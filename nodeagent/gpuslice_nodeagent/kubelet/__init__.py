"""The kubelet as a device plugin sees it: its sockets, its pod list and its checkpoint."""
