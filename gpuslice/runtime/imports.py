"""Keep out of memory what two libraries import on their own, and gpuslice never calls.

That is 13 MB in each of our processes, and the agent runs on every node.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec


def skip_unused_imports() -> None:
    """For the start of a process that is ours. Whatever is skipped can still be imported."""
    # Their `__init__` only imports every subpackage, and with them requests and oauthlib.
    for package in ("kubernetes", "kubernetes.aio"):
        if package not in sys.modules and (spec := find_spec(package)):
            sys.modules[package] = module_from_spec(spec)
    # structlog imports rich if it can, for tracebacks that we never print.
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        import_module("structlog")
        del sys.modules["rich"]
