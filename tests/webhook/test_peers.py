"""Nothing that HAMi, vgpu-manager or Koordinator reads of a pod is dropped in silence."""

import json

import jsonpatch
import msgspec
import pytest

from gpuslice.domain import names
from gpuslice.domain.demand import Policy, Scope
from gpuslice.domain.request import RequestError
from gpuslice_extender.webhook.gpu_nodes import GpuNodes
from gpuslice_extender.webhook.mutation import MAX_WARNINGS, Rules, mutate
from gpuslice_extender.webhook.new_pod import NewPod
from tests.stack import container, limits, pod_manifest

NODES = GpuNodes(models=frozenset({"A10", "A100-SXM4-80GB"}), reports_numa=True, only_slices=True)
SLICE, TWO_CARDS = {"nvidia.com/gpumem": 3000}, {"nvidia.com/gpumem": 3000, "nvidia": 2}
KOORDINATOR = "scheduling.koordinator.sh/"


def admit(*containers, nodes=NODES, rules=None, spec=None, **details):
    """The mutation, and the pod after it. A second call must find nothing left to change."""
    spec = {"schedulerName": "default-scheduler"} | (spec or {})
    manifest = pod_manifest("p", *containers, spec=spec, **details)
    mutation = mutate(msgspec.convert(manifest, NewPod), rules or Rules(), nodes)
    pod = jsonpatch.apply_patch(manifest, mutation.patch)
    again = mutate(msgspec.convert(pod, NewPod), rules or Rules(), nodes)
    assert (again.patch, again.demand) == ([], mutation.demand)
    assert set(again.warnings) <= set(mutation.warnings)
    return mutation, pod


def warning(*containers, **details):
    (only,) = admit(*containers, **details)[0].warnings
    return only


def exclusive(mutation):
    return [each.name for each in mutation.demand.containers if each.request.exclusive]


def hint(**gpu):
    return {names.ALLOCATE_HINT: json.dumps({"gpu": gpu})}


def test_all_of_hamis_compute_means_the_card_alone_and_keeps_the_memory_limit():
    alone = container("alone", **SLICE, **{"nvidia.com/gpucores": 100})
    mutation, pod = admit(container("shares", **SLICE), alone)
    assert (exclusive(mutation), mutation.warnings) == (["alone"], [])
    wanted = limits(shared=1, core=100, memory="3000Mi")
    assert pod["spec"]["containers"][1]["resources"]["limits"] == wanted


@pytest.mark.parametrize(
    ("annotations", "alone", "policy"),
    [
        ({"hami.io/gpu-scheduler-policy": "spread,numa"}, False, Policy.SPREAD),
        ({"hami.io/gpu-scheduler-policy": "numa, binpack, spread"}, False, Policy.BINPACK),
        ({"hami.io/gpu-scheduler-policy": "mutex"}, True, None),
        ({"hami.io/gpu-scheduler-policy": "mutex,spread"}, True, Policy.SPREAD),
        ({"hami.io/gpu-scheduler-policy": "topology-aware"}, False, None),
        ({"nvidia.com/vgpu-mode": "hami-core,mig"}, False, None),
        ({"nvidia.com/vgpu-compute-policy": "fixed"}, False, None),
        ({"nvidia.com/device-topology-mode": "link-strict"}, False, None),
        (hint(exclusivePolicy="DeviceLevel"), True, None),
        ({names.EXCLUSIVE: "true"}, True, None),
        ({names.EXCLUSIVE: "false"}, False, None),
    ],
)
def test_values_that_are_honoured(annotations, alone, policy):
    mutation, _ = admit(annotations=annotations, **SLICE)
    assert (bool(exclusive(mutation)), mutation.demand.card_policy) == (alone, policy)
    assert mutation.warnings == []


@pytest.mark.parametrize(
    "annotations",
    [{"nvidia.com/numa-bind": "true"}, {"nvidia.com/device-topology-mode": "numa-strict"}],
)
def test_a_numa_requirement_binds_the_cards_of_a_container(annotations):
    assert admit(annotations=annotations, **TWO_CARDS)[0].demand.scope is Scope.NUMA
    assert admit(annotations=annotations, **SLICE)[0].demand.scope is None
    assert "NUMA" in warning(annotations=annotations, nodes=GpuNodes(), **TWO_CARDS)


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("nvidia.com/vgpu-mode", "mig", "nvidia.com/mig-1g.10gb"),
        ("nvidia.com/vgpu-mode", "mps", "nvidia.com/gpu-10gb"),
        ("nvidia.com/vgpu-mode", "mug", "hami-core, mig, mps"),
        ("nvidia.com/device-topology-mode", "link-strict", "write link"),
        ("nvidia.com/device-topology-mode", "ring", "numa-strict"),
        ("nvidia.com/numa-bind", "yes", "true"),
        ("hami.io/gpu-scheduler-policy", "spread,pack", "mutex"),
        ("hami.io/node-scheduler-policy", "mutex", "binpack"),
        ("nvidia.com/use-gputype", "NVIDIA", "A100,T4"),
    ],
)
def test_a_refusal_names_only_the_authors_key(key, value, fix):
    with pytest.raises(RequestError) as refused:
        admit(annotations={key: value}, **TWO_CARDS)
    message = str(refused.value)
    assert key in message and fix in message and "gpuslice.io/" not in message


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("nvidia.com/vgpu-compute-policy", "balance"),
        ("nvidia.com/memory-scheduler-policy", "physical"),
        ("nvidia.com/stuck-grace-period", "30s"),
        ("nvidia.com/cross-pod-topology", "true"),
        ("hami.io/device-scoring-weights", "core=2"),
        ("vgpu-manager.io/ignore-webhook", "true"),
        (KOORDINATOR + "gpu-partition-spec", '{"allocatePolicy":"Restricted"}'),
        (KOORDINATOR + "device-joint-allocate", '{"deviceTypes":["gpu","rdma"]}'),
        (KOORDINATOR + "reservation-affinity", "{}"),
        ("gang." + KOORDINATOR + "mode", "NonStrict"),
        (names.ALLOCATE_HINT, '{"rdma":{"vfSelector":{}}}'),
        (names.ALLOCATE_HINT, '{"gpu":{"exclusivePolicy":"PCIeLevel"}}'),
        (names.ALLOCATE_HINT, '{"gpu":{"requiredTopology":"PCIe"}}'),
    ],
)
def test_what_has_no_effect_is_warned_of(key, value):
    assert key in warning(annotations={key: value}, **SLICE)


def test_an_annotation_that_loses_to_another_is_warned_of():
    both = {"nvidia.com/use-gputype": "T4", names.INCLUDE_MODELS: "L4"}
    assert f"{names.INCLUDE_MODELS} overrides it" in warning(annotations=both, **SLICE)
    both = {"nvidia.com/use-gputype": "T4", "nvidia.com/include-gpu-type": "L4"}
    told = mutate(
        msgspec.convert(pod_manifest("p", annotations=both, **SLICE), NewPod), Rules(), NODES
    )
    assert "include-gpu-type overrides it" in told.warnings[0]


def test_a_model_that_only_the_peer_would_match_is_named():
    assert "A100-SXM4-80GB" in warning(annotations={"nvidia.com/nouse-gputype": "A10"}, **SLICE)


def test_hamis_priority_and_a_beaten_percentage_are_dropped_with_a_warning():
    for amounts, left in (
        ({"nvidia": 1}, limits(shared=1, core=100, ratio=100)),
        (SLICE, limits(shared=1, memory="3000Mi")),
        ({"cpu": 1}, limits(cpu=1)),
    ):
        mutation, pod = admit(**amounts, **{"nvidia.com/priority": 0})
        assert pod["spec"]["containers"][0]["resources"]["limits"] == left
        assert "priorityClassName" in mutation.warnings[0]
    assert "gpumem-percentage has no" in warning(**SLICE, **{"nvidia.com/gpumem-percentage": 5})


@pytest.mark.parametrize("name", ["koordinator.sh/rdma", "koordinator.sh/fpga"])
def test_koordinators_other_devices_are_refused_beside_a_slice(name):
    with pytest.raises(RequestError, match=f"{name} would get no device"):
        admit(gpu=100, **{name: 1})
    assert [step["path"] for step in admit(**{name: 1})[0].patch] == ["/spec/containers/0/env"]


@pytest.mark.parametrize(
    ("details", "fix"),
    [
        ({"koordinator.sh/gpu-mem": 5}, "did you mean"),
        ({"koordinator.io/gpu-memory": 5}, names.GPU_MEMORY),
        ({"gpuslice.io/gpu-memory": 5}, names.GPU_MEMORY),
        ({"koordinator.sh/gpu-shared": 1}, names.GPU_SHARED),
        ({"koordinator.sh/gpu-fraction": 1}, names.GPU_MEMORY),
        ({"nvidia.com/gpucore": 5}, "nvidia.com/gpucores"),
        ({"nvidia.com/gpu-mem": 5}, "nvidia.com/gpumem"),
        ({"annotations": {"nvidia.com/use-gpu-type": "T4"}}, "nvidia.com/use-gputype"),
        ({"annotations": {"hami.io/use-gputype": "T4"}}, "nvidia.com/use-gputype"),
        ({"annotations": {"gpuslice.io/include-model": "T4"}}, names.INCLUDE_MODELS),
        ({"annotations": {"nvidia.com/gpumem": "3000"}}, "resources.limits"),
        ({"annotations": {names.CONVERT_NVIDIA_GPU: "true"}}, "the pod's labels"),
        ({"annotations": {names.ISOLATION_PROVIDER: "HAMi-core"}}, "the pod's labels"),
        ({"annotations": {names.MOVABLE: "true"}}, "the pod's labels"),
        ({"labels": {"gpuslice.io/moveable": "true"}}, names.MOVABLE),
        ({"labels": {names.NODE_POLICY: "spread"}}, "the pod's annotations"),
    ],
)
def test_a_misspelt_or_misplaced_key_is_named_with_its_fix(details, fix):
    ((key, value),) = details.items()
    told = warning(gpu=30, **details)
    assert (next(iter(value)) if isinstance(value, dict) else key) in told and fix in told


def test_consent_to_moves_draws_no_warning():
    assert admit(gpu=30, labels={names.MOVABLE: "true"})[0].warnings == []


def test_other_projects_keys_are_not_taken_for_mistakes():
    resources = ("amd.com/gpu", "nvidia.com/mig-1g.5gb", "nvidia.com/gpu.shared", "rdma/hca")
    keys = (
        "app.kubernetes.io/name",
        "kubernetes.io/limit-ranger",
        "koordinator.sh/qosClass",
        "koordinator.sh/priority",
        "nvidia.com/gpu.product",
        "hami.io/vgpu-devices-allocated",
        "hami.io/bind-phase",
        "nvidia.com/predicate-node",
        "gpuslice.io/enforcement",
        "gpuslice.io/moved-from",
        "gpu",
    )
    marks = dict.fromkeys(keys, "x")
    mutation, _ = admit(gpu=30, annotations=marks, labels=marks, **dict.fromkeys(resources, 1))
    assert mutation.warnings == []


def test_warnings_are_few_and_hold_no_control_characters():
    keys = {f"gpuslice.io/\x1b[2J{number}": "x" for number in range(5_000)}
    warnings = admit(gpu=30, annotations=keys)[0].warnings
    assert len(warnings) == MAX_WARNINGS and all(each.isprintable() for each in warnings)


def test_a_plain_request_is_told_how_to_opt_in():
    assert names.CONVERT_NVIDIA_GPU in warning(nvidia=1)
    assert admit(nvidia=1, nodes=GpuNodes())[0].warnings == []
    theirs = {"nvidia.com/use-gputype": "A100"}
    assert "use-gputype has no effect" in warning(nvidia=1, annotations=theirs, nodes=GpuNodes())
    assert admit(nvidia=1, rules=Rules(convert_nvidia_gpu=True))[0].demand.containers


def test_taking_over_from_another_scheduler_is_said():
    told = warning(gpu=30, spec={"schedulerName": "volcano"})
    assert "volcano" in told and "leaveSchedulers" in told


def test_all_visible_devices_become_the_containers_own():
    every = {"name": names.VISIBLE_DEVICES_ENV, "value": "all"}
    env = {"env": [every, {"name": "KEPT", "value": "1"}, every]}
    mutation, pod = admit(container(gpu=30) | env, container("side") | {"env": [every]})
    assert [each["env"] for each in pod["spec"]["containers"]] == [
        [{"name": "KEPT", "value": "1"}],
        [every | {"value": "void"}],
    ]
    assert "NVIDIA_VISIBLE_DEVICES=all is dropped" in mutation.warnings[0]


def test_too_many_gpu_containers_are_refused_before_the_rest_is_read():
    containers = [container(f"c{number}", gpu=1) for number in range(101)]
    with pytest.raises(RequestError, match="at most 100 containers"):
        admit(*containers, container("never-read", gpu="nonsense"))
