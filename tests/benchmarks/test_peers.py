"""The parts of the side-by-side benchmark that need no peer: its judge, and its work."""

import json

import pytest

from benchmarks.peers.hami import Hami
from benchmarks.peers.judge import Bound, Verdict, judge
from benchmarks.peers.kai import Kai
from benchmarks.peers.ours import Gpuslice
from benchmarks.peers.work import pod_of, rounds
from gpuslice.domain import names
from gpuslice.kube.api import Json
from gpuslice.sim.workload.synthetic import synthetic_trace
from gpuslice.sim.workload.trace import TraceNode, TracePod

NODES = [TraceNode(name="a", gpus=2), TraceNode(name="b", gpus=2)]
HALF, MORE = pod_of(percent=50), pod_of(percent=51)
MEMORY = TracePod(gpus=1, core=10, memory=60)


@pytest.mark.parametrize(
    ("pods", "verdict"),
    [
        pytest.param([(HALF, "a", "0"), (HALF, "a", "0")], (25, 0, 0), id="exactly full"),
        pytest.param([(HALF, "a", "0"), (MORE, "a", "0")], (25.25, 1, 0), id="one percent over"),
        pytest.param([(HALF, "a", "0"), (MORE, "b", "0")], (25.25, 0, 0), id="on two nodes"),
        pytest.param([(MEMORY, "a", "0"), (MEMORY, "a", "0")], (17.5, 1, 0), id="memory alone"),
        pytest.param(
            [(pod_of(2), "a", "01"), (HALF, "a", "1")], (62.5, 1, 0), id="on a whole card"
        ),
        pytest.param(
            [(pod_of(2), "a", "01"), (HALF, "a", "2")], (62.5, 1, 0), id="a card too many"
        ),
        pytest.param([(HALF, "c", "0")], (12.5, 1, 0), id="no such node"),
        pytest.param([(HALF, "a", "")], (0, 0, 1), id="no record"),
        pytest.param([(pod_of(2), "a", "00")], (0, 1, 1), id="one card twice"),
        pytest.param([(TracePod(), "a", "")], (0, 0, 0), id="no GPU"),
    ],
)
def test_the_judge(pods: list[tuple[TracePod, str, str]], verdict: tuple[float, int, int]) -> None:
    assert judge(NODES, (Bound(*pod) for pod in pods)) == Verdict(*verdict)


def _pod(uid: str = "u", limits: Json | None = None, **metadata: Json) -> Json:
    containers = [{"resources": {"limits": limits} if limits else {}}]
    return {"metadata": {"uid": uid, **metadata}, "spec": {"containers": containers}}


def test_each_schedulers_record_names_its_cards() -> None:
    ours = {names.KOORDINATOR_ALLOCATION: json.dumps({"gpu": [{"id": "x"}, {"id": "y"}]})}
    hami = {"hami.io/vgpu-devices-allocated": "x,NVIDIA,16384,100:y,NVIDIA,16384,100:;"}
    assert Gpuslice.cards(_pod(annotations=ours)) == ["x", "y"]
    assert Hami.cards(_pod(annotations=hami)) == ["x", "y"]
    assert Kai.cards(_pod(labels={"runai-gpu-group": "x"})) == ["x"]
    assert Gpuslice.cards(_pod()) == Hami.cards(_pod()) == Kai.cards(_pod()) == []


def test_whole_cards_under_kai_are_oversold_only_when_the_node_has_too_few() -> None:
    pods = [Bound(pod_of(), "a", Kai.cards(_pod(uid, {"nvidia.com/gpu": "1"}))) for uid in "uvw"]
    assert [judge(NODES, pods[:count]).oversold_cards for count in (2, 3)] == [0, 1]


def test_the_load_stays_within_one_pod_of_full_after_filling() -> None:
    trace = synthetic_trace()
    filling, turning = rounds(trace, seed=1, turnovers=0.5)
    present = {name: pod for each in filling for name, pod in each.arriving.items()}
    loads = [sum(pod.volume for pod in present.values())]
    for each in turning:
        for name in each.leaving:
            del present[name]
        present |= each.arriving
        loads.append(sum(pod.volume for pod in present.values()))
    assert len(loads) == 11
    assert all(0 <= 100 * trace.gpus - load < 800 for load in loads)
    assert all(each.leaving for each in turning)
