import contextlib
import io
import sys
from dataclasses import dataclass

import pytest

from gpuslice.cli import main


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def said(self):
        """The output with line wrapping undone."""
        return " ".join(self.out.split())


@pytest.fixture
def gpuslice(monkeypatch):
    """Run the command in this process, as its entry point does."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpuslice", *map(str, arguments)])
        out, err = io.StringIO(), io.StringIO()
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as ended,
        ):
            main()
        code = ended.value.code
        if isinstance(code, str):
            return Result(1, out.getvalue(), f"{err.getvalue()}{code}\n")
        return Result(code or 0, out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def cluster(stack, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(stack.plane.kubeconfig))
    monkeypatch.setenv("COLUMNS", "80")
    return stack
