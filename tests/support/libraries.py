"""Files that pass for an isolation library."""

from pathlib import Path

from tests.agent.standin import compile_library


def idle_library(path: Path, text: str = "") -> Path:
    """One that does nothing, and has `text` in it."""
    (source := path.with_suffix(".c")).write_text(f'const char text[] = "{text}";')
    compile_library(source, path, path.name)
    return path
