"""Every mode under a real kubelet, from a pending pod to a running container."""

import json
from collections.abc import Callable
from pathlib import Path

import pytest

from gpuslice.domain import names
from gpuslice.domain.quantity import GI, parse_quantity
from gpuslice.domain.sharing.annotations import PARTITIONING_LABEL
from gpuslice.formats.sharing_config import time_slicing_config
from gpuslice.sim.cluster import Child
from tests.stack import Stack
from tests.support.cluster import DEVICES, EVENTS, NODES, PODS
from tests.support.grants import published_uuids
from tests.support.kubelet import KubeletNode, NodeSetup, container, pod
from tests.support.standin_mps import StandInMps
from tests.support.versions import NEWEST, OLDEST
from tests.support.wait import eventually

TWO_TIME_SLICED = """\
version: v1
sharing:
  timeSlicing:
    resources:
    - {name: nvidia.com/gpu, replicas: 3, devices: [0, 1]}
"""


class Cluster:
    def __init__(self, kubelet: KubeletNode, stack: Stack, partitioning: str) -> None:
        self.kubelet, self.stack, self.admin = kubelet, stack, stack.admin
        labels = {PARTITIONING_LABEL: partitioning}
        self.admin.patch(f"{NODES}/{kubelet.name}", {"metadata": {"labels": labels}})

    def submit(
        self, name: str, resource: str, amount: int = 1, script: str = "", **spec: object
    ) -> None:
        main = container("main", {f"nvidia.com/{resource}": amount}, f"{script}\nenv; sleep 3600")
        self.admin.create(PODS, pod(name, main, schedulerName=names.SCHEDULER_NAME, **spec))

    def device(self, name: str, timeout: float = 30) -> str:
        return eventually(lambda: self.environment(name)[names.VISIBLE_DEVICES_ENV], timeout, 0.2)

    def environment(self, name: str) -> dict[str, str]:
        return self.kubelet.environment(name, "main")

    def modes(self) -> list[str]:
        cards = self.admin.get(f"{DEVICES}/{self.kubelet.name}")["spec"]["devices"]
        return [card["labels"]["gpuslice.io/mode"] for card in cards]

    def offered(self, resource: str) -> str:
        return self.stack.node(self.kubelet.name)["status"]["allocatable"].get(resource, "0")

    def annotation(self, key: str) -> str:
        return self.stack.node(self.kubelet.name)["metadata"]["annotations"][
            f"nos.nebuly.com/{key}"
        ]

    def undisturbed(self, *pods: str) -> bool:
        statuses = [self.stack.pod(name)["status"] for name in pods]
        return all(
            (status["phase"], status["containerStatuses"][0]["restartCount"]) == ("Running", 0)
            for status in statuses
        )


@pytest.mark.parametrize("version", [OLDEST])
def test_two_cards_are_time_sliced_and_two_are_cut_for_pending_pods(
    kubelet: KubeletNode, stack: Stack, tmp_path: Path
) -> None:
    cluster = Cluster(kubelet, stack, "mig")
    (config := tmp_path / "config.yaml").write_text(TWO_TIME_SLICED)
    stack.start("reconciler")
    kubelet.start_agent("--simulate", "a100-80gb:4", "--config", str(config))
    stack.start_scheduling()
    cards = published_uuids(stack.admin, kubelet.name)

    profiles = {"a": "1g.10gb", "b": "1g.10gb", "c": "2g.20gb", "d": "3g.40gb", "e": "7g.80gb"}
    for name, profile in profiles.items():
        cluster.submit(name, f"mig-{profile}")
    # Each card drains on its own timer, and a pod that came between the two would get only one.
    eventually(lambda: cluster.offered(names.NVIDIA_GPU) == "6", timeout=60)
    cluster.submit("pair", "gpu", 2)
    eventually(lambda: cluster.undisturbed(*profiles), timeout=60, interval=0.5)

    instances = {name: cluster.device(name) for name in profiles}
    assert len(set(instances.values())) == 5
    assert all(uuid.startswith("MIG-") for uuid in instances.values())
    assert cluster.modes() == ["time-slicing", "time-slicing", "mig", "mig"]
    assert sorted(cluster.device("pair").split(",")) == sorted(cards[:2])
    assert (cluster.offered(names.GPU_SHARED), cluster.offered(names.GPU_CORE)) == ("0", "0")
    assert cluster.annotation("status-partitioning-plan") == cluster.annotation(
        "spec-partitioning-plan"
    )

    # The idle 2g gives way to two 1g, beside the busy instances.
    stack.delete("c")
    for name in "fg":
        cluster.submit(name, "mig-1g.10gb")
    # Four replicas are free, but on only two cards.
    cluster.submit("three", "gpu", 3)
    assert len({cluster.device("f"), cluster.device("g"), *instances.values()}) == 7
    assert sorted(cluster.device("three").split(",")) == sorted(cards[:2])
    eventually(lambda: cluster.offered("nvidia.com/mig-2g.20gb") == "0")

    config.write_text(TWO_TIME_SLICED.replace("replicas: 3", "replicas: 5"))
    eventually(lambda: cluster.offered(names.NVIDIA_GPU) == "10")
    assert cluster.undisturbed("a", "b", "d", "e", "pair")
    state = (kubelet.kubelet_dir / "gpuslice" / "sharing.json").read_text()
    assert [name for name, uuid in instances.items() if uuid in state] == ["a", "b", "d", "e"]


def test_several_replicas_of_the_only_card_run_or_wait_and_never_fail(
    start_node: Callable[[NodeSetup], KubeletNode], stack: Stack, tmp_path: Path
) -> None:
    def configure(replicas: int, *, one_only: bool) -> None:
        config.write_text(time_slicing_config(replicas, rename=False, one_only=one_only))
        eventually(lambda: parse_quantity(cluster.offered(names.NVIDIA_GPU)) == replicas)

    kubelet = start_node(NodeSetup())
    cluster, config = Cluster(kubelet, stack, ""), tmp_path / "config.yaml"
    config.write_text("version: v1")
    stack.start("reconciler")
    kubelet.start_agent("--simulate=t4:1", f"--config={config}", "--drain-seconds=0.1")
    stack.start_scheduling()
    (card,) = published_uuids(stack.admin, kubelet.name)

    configure(8, one_only=False)
    selector = {"nvidia.com/gpu.replicas": "8", "nvidia.com/gpu.sharing-strategy": "time-slicing"}
    cluster.submit("pair", "gpu", 2, nodeSelector=selector)
    assert cluster.device("pair") == card

    configure(4000, one_only=True)
    cluster.submit("refused", "gpu", 2)

    def why_waiting() -> str:
        return stack.pod("refused")["status"]["containerStatuses"][0]["state"]["waiting"]["message"]

    assert "and the limit is 1" in eventually(why_waiting)
    assert stack.pod("refused")["status"]["phase"] == "Pending"
    assert cluster.undisturbed("pair")


@pytest.mark.parametrize("version", [NEWEST])
def test_unequal_mps_shares_on_a_hybrid_node_outlive_the_agent(
    kubelet: KubeletNode,
    stack: Stack,
    mps: StandInMps,
    start_supervisor: Callable[[Path], Child],
    tmp_path: Path,
) -> None:
    cluster = Cluster(kubelet, stack, "hybrid")
    (conditions := tmp_path / "conditions.json").write_text('{"version": 1}')
    flags = ("--simulate=a100-80gb:2", f"--simulate-conditions={conditions}", "--drain-seconds=1")
    stack.start("reconciler", "--partition-batch-seconds=0.5", "--partition-idle-seconds=2")
    supervisor = start_supervisor(kubelet.kubelet_dir / "gpuslice")
    agent = kubelet.start_agent(*flags)
    stack.start_scheduling()
    cards = published_uuids(stack.admin, kubelet.name)

    cluster.submit("whole", "mig-7g.80gb")
    cluster.device("whole")
    for size in (10, 30):
        cluster.submit(f"mps-{size}", f"gpu-{size}gb", script="ls $CUDA_MPS_PIPE_DIRECTORY")
    # The host's second card is the container's first.
    for size, percent in ((10, "12"), (30, "37")):
        assert cluster.device(f"mps-{size}") == cards[1]
        environment = cluster.environment(f"mps-{size}")
        assert environment["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == f"0={size * 1024}M"
        assert environment["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == percent
        assert kubelet.output(f"mps-{size}", "main").startswith("control\n")
    assert cluster.modes() == ["mig", "mps"]
    assert mps.compute_mode(cards[1]) == "Exclusive_Process"
    (daemon,) = mps.daemons()

    agent.kill()
    kubelet.start_agent(*flags, "--grace-seconds=1")
    assert cluster.undisturbed("mps-10")
    # MPS caps each process, so it is the meter that sees a container pass its share.
    process = {"pid": kubelet.pid("mps-10"), "memoryBytes": 12 * GI}
    conditions.write_text(
        json.dumps({"version": 1, "cards": [{"minor": 1, "processes": [process]}]})
    )
    cluster.submit("mps-40", "gpu-40gb")
    assert cluster.device("mps-40") == cards[1]
    assert mps.daemons() == [daemon]
    over = f"container main uses 12Gi of {cards[1]}, and was granted 10Gi"
    eventually(lambda: over in (event["message"] for event in stack.admin.list(EVENTS)))
    conditions.write_text('{"version": 1}')
    assert cluster.undisturbed("whole", "mps-10", "mps-30")

    stack.admin.delete(PODS)
    eventually(lambda: cluster.modes() == ["slices", "slices"], timeout=40)
    eventually(
        lambda: cluster.offered(names.GPU_SHARED) == cluster.offered(names.GPU_CORE) == "200"
    )
    assert (mps.daemons(), mps.compute_mode(cards[1])) == ([], "Default")
    assert supervisor.running
