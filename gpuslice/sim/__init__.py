"""Clusters without hardware: a local control plane, the demo and the simulator."""
