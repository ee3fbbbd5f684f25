"""An extender that does nothing, on our HTTP stack: every node passes, and every score is 0."""

import sys
from itertools import repeat
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from gpuslice.runtime.address import Address
from gpuslice.runtime.http import create_app, decode_json, json_response, read_body, serve
from gpuslice.runtime.process import run_until_signalled
from gpuslice.sim.cluster import Child
from gpuslice.sim.installation import is_ready
from gpuslice_extender.wire import MAX_BODY_BYTES, ExtenderArgs, FilterResult, HostPriority


def start_null_extender(port: int, log_dir: Path) -> Child:
    command = [sys.executable, "-m", "benchmarks.null_extender", f"127.0.0.1:{port}"]
    child = Child(command, log_dir / "null-extender.log")
    child.wait_until(lambda: is_ready(port))
    return child


def main(listen: str) -> None:
    app = create_app()

    async def names_in(request: Request) -> list[str]:
        return decode_json(await read_body(request, MAX_BODY_BYTES), ExtenderArgs).names()

    async def filter_nodes(request: Request) -> Response:
        return json_response(FilterResult(node_names=await names_in(request)))

    async def prioritize(request: Request) -> Response:
        return json_response(list(map(HostPriority, await names_in(request), repeat(0))))

    app.add_route("/filter", filter_nodes, ["POST"])
    app.add_route("/prioritize", prioritize, ["POST"])
    run_until_signalled(serve(app, Address.parse(listen)))


if __name__ == "__main__":
    main(sys.argv[1])
