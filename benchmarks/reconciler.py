"""How many writes the reconciler needs for new nodes, by the real API server's own count."""

import re
import time
from collections import Counter

import typer

from benchmarks.manifests import add_nodes, all_reconciled, local_cluster
from benchmarks.measure import Targets, cpu_seconds, peak_megabytes
from gpuslice.sim.cluster import Admin
from gpuslice.sim.workload.trace import TraceNode

_NODE_WRITES = re.compile(
    r'^apiserver_request_total\{.*resource="nodes".*subresource="(\w*)",'
    r'verb="(?:PATCH|PUT|APPLY)".*\} (\d+)$',
    re.MULTILINE,
)


def main(nodes: int = 5_000, quiet_seconds: int = 60) -> None:
    with local_cluster() as stack:
        admin = stack.plane.admin
        add_nodes(
            admin,
            (
                TraceNode(
                    name=f"node-{at}", gpus=8, model="T4", cpu_millis=64_000, ram_bytes=1 << 39
                )
                for at in range(nodes)
            ),
        )

        def done() -> bool:
            time.sleep(1)
            return _writes(admin).total() >= nodes and all_reconciled(admin)

        started, reconciler = time.monotonic(), stack.start("reconciler")
        reconciler.wait_until(done, timeout=1_800)
        print(
            f"{nodes} nodes in {time.monotonic() - started:.0f} s, with "
            f"{cpu_seconds(reconciler.pid):.0f} s of CPU "
            f"and {peak_megabytes(reconciler.pid):.0f} MB"
        )
        first = _writes(admin)
        time.sleep(quiet_seconds / 2)
        reconciler.stop()
        restarted = stack.start("reconciler")
        time.sleep(quiet_seconds / 2)
        if not restarted.running:
            raise RuntimeError(f"the reconciler did not restart: {restarted.output()}")
        later = _writes(admin).total() - first.total()

    # Every node needs its labels and its status written, so this mean is also the most for one.
    print(f"writes: {first['']} to metadata, {first['status']} to status")
    targets = Targets()
    targets.at_most("writes a node", first.total() / nodes, 2)
    targets.at_most(f"writes in the next {quiet_seconds} s, with a restart", later, 0)
    targets.finish()


def _writes(admin: Admin) -> Counter[str]:
    """Attempts too, by subresource."""
    writes: Counter[str] = Counter()
    for subresource, count in _NODE_WRITES.findall(admin.get("/metrics")["message"]):
        writes[subresource] += int(count)
    return writes


if __name__ == "__main__":
    typer.run(main)
