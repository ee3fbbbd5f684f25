"""What the node has besides its cards: a driver, a toolkit, a runtime and perhaps SELinux."""
