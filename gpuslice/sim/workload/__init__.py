"""The nodes and pods that a simulation runs on."""
