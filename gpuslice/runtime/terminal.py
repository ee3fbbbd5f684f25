"""What a command needs to write to a terminal."""

from gpuslice.domain.text import printable

__all__ = ["printable"]
