from tests.cli.conftest import cluster, gpuslice

__all__ = ["cluster", "gpuslice"]
