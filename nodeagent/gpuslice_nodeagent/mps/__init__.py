"""MPS. Its daemons run under `gpuslice mps-daemon`, so that they outlive the agent.

The two processes share only a directory. The agent writes which cards each daemon should serve,
and the supervisor writes which it has taken over.
"""
