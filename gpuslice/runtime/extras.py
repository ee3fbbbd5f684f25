"""How to add an optional library to the environment that this program runs in."""

import shlex
import shutil
import sys
from importlib.util import find_spec


def install_command(package: str) -> str:
    """It names the library and not our extra, which only our own wheel or source could supply."""
    python = shlex.quote(sys.executable)
    if find_spec("pip"):
        return f"{python} -m pip install {package}"
    if shutil.which("uv"):
        return f"uv pip install --python {python} {package}"
    return f"{python} -m ensurepip && {python} -m pip install {package}"
