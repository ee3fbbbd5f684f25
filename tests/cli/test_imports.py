"""What a server keeps in memory before it has seen any object."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys
from gpuslice.cli import app
app(["scheduler-config"], standalone_mode=False)
import gpuslice_{server}
print(*sys.modules)
from kubernetes import config
import rich.table
"""


@pytest.mark.parametrize("server", ["extender.service", "reconciler.service", "nodeagent.agent"])
def test_a_server_leaves_out_the_libraries_that_it_never_calls(server):
    program = PROGRAM.format(server=server)
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    modules = set(output.splitlines()[-1].split())
    assert "kubernetes.aio.client" in modules
    assert modules & {"requests", "oauthlib", "kubernetes.client", "rich", "fastapi"} == set()
