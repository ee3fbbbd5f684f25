"""The agent under a real kubelet and containerd, with pods bound by the test."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpuslice.domain import names
from gpuslice.domain.quantity import MI
from gpuslice_nodeagent.kubelet.device_ids import device_of
from gpuslice_nodeagent.kubelet.paths import KubeletPaths
from gpuslice_nodeagent.kubelet.pod_resources import list_pods
from tests.support.cluster import NODES, PODS
from tests.support.grants import bind, published_uuids, slice_limits
from tests.support.kubelet import KubeletNode, container, pod
from tests.support.wait import eventually


def serve(kubelet: KubeletNode, cards: int, *flags: str) -> list[str]:
    kubelet.start_agent("--simulate", f"t4:{cards}", *flags)
    wait_for_slots(kubelet, cards)
    return published_uuids(kubelet.plane.admin, kubelet.name)


def wait_for_slots(kubelet: KubeletNode, cards: int) -> None:
    def slots() -> str:
        node = kubelet.plane.admin.get(f"{NODES}/{kubelet.name}")
        return node["status"]["allocatable"][names.GPU_SHARED]

    eventually(lambda: slots() == str(100 * cards))


def run(kubelet: KubeletNode, manifest: dict[str, Any], cards: list[str]) -> None:
    admin = kubelet.plane.admin
    bind(admin, admin.create(PODS, manifest), kubelet.name, cards)


def slice_in(kubelet: KubeletNode, name: str) -> tuple[str, int]:
    """The cards and MiB that a pod's main container prints."""

    def printed() -> tuple[str, int]:
        environment = kubelet.environment(name, "main")
        memory = environment[names.MEMORY_BYTES_ENV].split(",")[0]
        return environment[names.VISIBLE_DEVICES_ENV], int(memory) // MI

    return eventually(printed, timeout=60)


def small(name: str, mebibytes: int) -> dict[str, Any]:
    return pod(name, container("main", slice_limits(mebibytes, core=1)))


def test_pods_bound_in_shuffled_order_get_their_own_slices(kubelet: KubeletNode) -> None:
    cards, admin = serve(kubelet, 2), kubelet.plane.admin
    stored = [admin.create(PODS, small(f"p{n}", 100 + n)) for n in range(12)]
    order = random.Random(1).sample(range(12), 12)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: bind(admin, stored[n], kubelet.name, [cards[n % 2]]), order))
    for n in range(12):
        assert slice_in(kubelet, f"p{n}") == (cards[n % 2], 100 + n)


async def test_the_kubelets_record_names_the_granted_cards(kubelet: KubeletNode) -> None:
    granted = serve(kubelet, 8)[1::2]
    run(kubelet, pod("wide", container("main", slice_limits(100, cards=4))), granted)
    assert slice_in(kubelet, "wide") == (",".join(granted), 100)

    (listed,) = await list_pods(KubeletPaths(kubelet.kubelet_dir).pod_resources, names.GPU_SHARED)

    assert sorted(map(device_of, listed.device_ids["main"])) == sorted(granted)


def test_a_pod_force_deleted_and_recreated_gets_its_new_slice(kubelet: KubeletNode) -> None:
    cards = serve(kubelet, 2)
    for turn in range(9):
        run(kubelet, small("same", 10000 + turn), [cards[turn % 2]])
        # The others are deleted while the kubelet is admitting or starting them.
        if turn % 4 == 0:
            assert slice_in(kubelet, "same") == (cards[turn % 2], 10000 + turn)
        kubelet.plane.admin.delete(f"{PODS}/same")


def test_an_oversold_pod_fails_with_the_reason_and_blocks_nobody(kubelet: KubeletNode) -> None:
    cards, admin = serve(kubelet, 1), kubelet.plane.admin
    run(kubelet, small("first", 10000), cards)
    assert slice_in(kubelet, "first") == (cards[0], 10000)

    run(kubelet, small("greedy", 10000), cards)
    run(kubelet, small("modest", 5000), cards)

    assert "would be oversold" in eventually(
        lambda: admin.get(f"{PODS}/greedy")["status"]["message"]
    )
    assert slice_in(kubelet, "modest") == (cards[0], 5000)


def test_a_rejected_pod_and_a_finished_one_block_nobody(kubelet: KubeletNode) -> None:
    cards, admin = serve(kubelet, 1), kubelet.plane.admin
    run(kubelet, pod("rejected", container("main", slice_limits(100) | {"cpu": 999})), cards)
    run(kubelet, pod("finished", container("main", slice_limits(100), "true")), cards)
    for name, phase in (("rejected", "Failed"), ("finished", "Succeeded")):
        eventually(lambda n=name, p=phase: admin.get(f"{PODS}/{n}")["status"]["phase"] == p, 60)

    for n in range(12):
        run(kubelet, small(f"p{n}", 100 + n), cards)

    assert [slice_in(kubelet, f"p{n}")[1] for n in range(12)] == list(range(100, 112))


def test_a_pod_that_came_before_the_agent_blocks_nobody(kubelet: KubeletNode) -> None:
    admin = kubelet.plane.admin
    admin.create(PODS, pod("stray", container("main", slice_limits(100)), nodeName=kubelet.name))
    eventually(lambda: kubelet.output("stray", "main"), timeout=60)
    cards = serve(kubelet, 1)

    run(kubelet, small("next", 200), cards)

    assert slice_in(kubelet, "next") == (cards[0], 200)
    assert names.VISIBLE_DEVICES_ENV not in kubelet.environment("stray", "main")


def test_it_registers_again_within_5_s_of_a_kubelet_restart(kubelet: KubeletNode) -> None:
    cards, admin = serve(kubelet, 1), kubelet.plane.admin
    run(kubelet, small("before", 100), cards)
    eventually(lambda: admin.get(f"{PODS}/before")["status"]["phase"] == "Running", timeout=60)
    socket = KubeletPaths(kubelet.kubelet_dir).registration
    restarted = time.time()

    kubelet.restart_kubelet()

    eventually(lambda: socket.exists() and socket.stat().st_mtime > restarted, timeout=60)
    eventually(lambda: kubelet.plugin_connections() == 2, timeout=5)
    run(kubelet, small("after", 200), cards)
    assert slice_in(kubelet, "after") == (cards[0], 200)
    status = admin.get(f"{PODS}/before")["status"]
    assert (status["phase"], status["containerStatuses"][0]["restartCount"]) == ("Running", 0)


def test_mounts_and_device_nodes_reach_the_container(
    kubelet: KubeletNode, socket_dir: Path
) -> None:
    (devices := socket_dir / "driver" / "dev").mkdir(parents=True)
    for name in ("nvidiactl", "nvidia0", "nvidia1"):
        (devices / name).symlink_to("/dev/null")
    flags = ["--device-list-strategy", "volume-mounts", "--pass-device-specs"]
    cards = serve(kubelet, 2, *flags, "--dev-root", str(devices.parent))
    script = "echo /dev/nvidia* $NVIDIA_VISIBLE_DEVICES/*"

    run(kubelet, pod("p", container("main", slice_limits(100), script)), cards[1:])

    assert eventually(lambda: kubelet.output("p", "main"), timeout=60).split() == [
        "/dev/nvidia1",
        "/dev/nvidiactl",
        f"/var/run/nvidia-container-devices/{cards[1]}",
    ]
