"""From a plain request to a running container, with every component and nothing scripted."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from gpuslice.domain import names
from gpuslice.domain.allocation import decode_allocation
from gpuslice.domain.quantity import MI
from gpuslice.sim.cluster import Child
from tests.stack import Stack, limits
from tests.support.cluster import PODS
from tests.support.kubelet import KubeletNode, container, pod
from tests.support.versions import NEWEST, OLDEST
from tests.support.wait import eventually

CARDS = ("--simulate", "a100-40gb:4,t4:2")
VARIABLES = (names.VISIBLE_DEVICES_ENV, names.MEMORY_BYTES_ENV, names.CORE_PERCENT_ENV)


class Wave:
    """Forty pods in which no two containers, of any wave, ask for the same memory."""

    def __init__(self, first: int) -> None:
        # By pod and container: cards, bytes on each and percent of each. None is a CPU container.
        self.asked: dict[tuple[str, str], tuple[int, int, int] | None] = {}
        self.pods = [self._pod(number) for number in range(first, first + 40)]

    def _pod(self, number: int) -> dict[str, Any]:
        name = f"pod-{number}"

        def gpu(label: str, cards: int = 1, **details: str) -> dict[str, Any]:
            position = sum(owner == name for owner, _ in self.asked)
            memory, core = (500 + 4 * number + position) * MI, 1 + position
            self.asked[name, label] = (cards, memory, core)
            wanted = limits(memory=memory * cards, core=core * cards)
            return container(label, wanted | (limits(shared=cards) if cards > 1 else {}), **details)

        init: list[dict[str, Any]] = []
        others: list[dict[str, Any]] = []
        match number % 8:
            case 1:
                self.asked[name, "cpu"] = None
                others = [container("cpu"), gpu("second")]
            case 3:
                init = [gpu("init", script="env")]
            case 5:
                init = [gpu("sidecar") | {"restartPolicy": "Always"}, gpu("init", 2, script="env")]
        main = gpu("main", cards=2 if number % 8 == 7 else 1)
        return pod(name, main, *others, initContainers=init)


def check_every_container(kubelet: KubeletNode, wave: Wave) -> Counter[str]:
    """Hold what each container prints to its request and its record. Counts the cards seen."""
    eventually(lambda: all_running(kubelet, wave), timeout=120, interval=0.5)
    seen: Counter[str] = Counter()
    for (name, label), asked in wave.asked.items():
        printed = eventually(partial(kubelet.environment, name, label))
        values = [printed.get(variable) for variable in VARIABLES]
        if asked is None:
            assert values == ["void", None, None]
            continue
        count, memory, core = asked
        annotations = kubelet.plane.admin.get(f"{PODS}/{name}")["metadata"]["annotations"]
        grant = decode_allocation(annotations[names.ALLOCATION]).grant_for(label)
        assert grant is not None
        uuids = [piece.uuid for piece in grant.slices]
        assert len(set(uuids)) == count
        wanted = [uuids, [str(memory)] * count, [str(core)] * count]
        assert values == [",".join(each) for each in wanted], (name, label)
        seen.update(uuids)
    return seen


def all_running(kubelet: KubeletNode, wave: Wave) -> bool:
    statuses = {p["metadata"]["name"]: p["status"] for p in kubelet.plane.admin.list(PODS)}
    for name, _ in wave.asked:
        if statuses[name]["phase"] == "Failed":
            raise RuntimeError(f"{name} failed: {statuses[name]}")
    for name, _ in wave.asked:
        assert statuses[name]["phase"] == "Running", (name, statuses[name])
    return True


def crashing_pod(signal: Path) -> dict[str, Any]:
    """30% of a card, in a container that fails once when `signal`/crash appears."""
    script = "env; until busybox rm /signal/crash 2>/dev/null; do sleep 1; done; exit 1"
    main = container("main", limits(gpu=30), script)
    main["volumeMounts"] = [{"name": "signal", "mountPath": "/signal"}]
    volumes = [{"name": "signal", "hostPath": {"path": str(signal)}}]
    crashing = pod("crashing", main, restartPolicy="OnFailure", volumes=volumes)
    crashing["metadata"]["annotations"] = {names.INCLUDE_MODELS: "T4"}
    return crashing


def offered(stack: Stack, resource: str) -> str:
    return stack.node(KubeletNode.name)["status"]["allocatable"][resource]


@pytest.fixture
def agent(kubelet: KubeletNode, stack: Stack) -> Child:
    """With the other components, and its cards on sale."""
    stack.start("reconciler")
    started = kubelet.start_agent(*CARDS)
    stack.start_webhook()
    stack.start_scheduling()
    eventually(lambda: offered(stack, names.GPU_SHARED) == offered(stack, names.GPU_CORE) == "600")
    return started


@pytest.mark.parametrize("version", [OLDEST])
@pytest.mark.usefixtures("agent")
def test_forty_pods_at_once_under_the_oldest_kubelet(kubelet: KubeletNode, stack: Stack) -> None:
    wave = Wave(0)
    stack.submit_all(wave.pods)
    assert len(check_every_container(kubelet, wave)) > 1


@pytest.mark.parametrize("version", [NEWEST])
def test_forty_pods_at_once_before_and_after_an_agent_restart(
    kubelet: KubeletNode, stack: Stack, agent: Child, socket_dir: Path
) -> None:
    def restarts() -> int:
        return stack.pod("crashing")["status"]["containerStatuses"][0]["restartCount"]

    def crashing_slice() -> list[str]:
        return [kubelet.environment("crashing", "main")[variable] for variable in VARIABLES]

    (signal := socket_dir / "signal").mkdir()
    stack.admin.create(PODS, crashing_pod(signal))
    original = eventually(crashing_slice, timeout=60)
    assert original[1:] == [str(15360 * MI * 30 // 100), "30"]

    before, after = Wave(0), Wave(40)
    stack.submit_all(before.pods)
    assert len(check_every_container(kubelet, before)) > 1

    agent.kill()
    eventually(lambda: offered(stack, names.GPU_SHARED) == "0")
    kubelet.start_agent(*CARDS)
    eventually(lambda: offered(stack, names.GPU_SHARED) == "600")

    (signal / "crash").touch()
    stack.submit_all(after.pods)
    check_every_container(kubelet, after)
    check_every_container(kubelet, before)
    eventually(lambda: restarts() == 1, timeout=30)
    assert eventually(crashing_slice) == original
