"""Which containers are kept from the cards, and how."""

import base64
import json

import jsonpatch
import pytest

from gpuslice.domain import names
from gpuslice.domain.attachment import Attachment
from gpuslice.kube.api import UnreachableError
from gpuslice.reports.doctor.hiding_checks import unhidden
from gpuslice_extender.webhook.admission import Admission, Review
from gpuslice_extender.webhook.gpu_nodes import GpuNodes
from gpuslice_extender.webhook.mutation import Rules
from gpuslice_extender.webhook.new_pod import NewPod
from tests.build import decode
from tests.stack import container, pod_manifest
from tests.webhook.test_peers import admit

PRIVILEGED = {"securityContext": {"privileged": True}}
OTHER = {"name": "A", "value": "1"}


class SilentApi:
    async def request(self, *_):
        raise UnreachableError("no answer")

    get = find = request


def sees(*values):
    return {"env": [{"name": names.VISIBLE_DEVICES_ENV, "value": it} for it in values]}


def shown(pod):
    """Each container's values of the variable."""
    kinds = ("initContainers", "containers", "ephemeralContainers")
    return {
        each["name"]: [
            it.get("value") for it in each.get("env", ()) if it["name"] == names.VISIBLE_DEVICES_ENV
        ]
        for kind in kinds
        for each in pod["spec"].get(kind, ())
    }


def pod(*containers, spec=None, **details):
    return pod_manifest("p", *containers, spec={"schedulerName": "other"} | (spec or {}), **details)


async def hide(manifest, old=None):
    """The pod after /hide, or why it is refused. A second call must find nothing to change."""
    admission = Admission(SilentApi(), Rules(leave_schedulers=frozenset({"kai"})), GpuNodes)

    async def call(new):
        operation = "UPDATE" if old else "CREATE"
        request = {"uid": "u", "operation": operation, "object": new, "oldObject": old}
        review = decode({"request": request}, Review)
        return (await admission.review(review, only_hide=True))["response"]

    if not (answer := await call(manifest))["allowed"]:
        return answer["status"]["message"]
    after = jsonpatch.apply_patch(
        manifest, json.loads(base64.b64decode(answer.get("patch", "W10=")))
    )
    assert "patch" not in await call(after)
    return after


@pytest.mark.parametrize(
    ("details", "values"),
    [
        ({}, ["void"]),
        ({"env": [OTHER]}, ["void"]),
        ({"envFrom": [{"configMapRef": {"name": "c"}}]}, ["void"]),
        (sees("all"), ["void"]),
        (sees("void", "0,1"), ["void", "void"]),
        (sees("$(A)"), ["void"]),
        ({"env": [{"name": names.VISIBLE_DEVICES_ENV, "valueFrom": {"fieldRef": {}}}]}, ["void"]),
        (sees("none"), ["none"]),
        (container(nvidia=0), ["void"]),
        (container(**{"nvidia.com/hostdev": 1, "rdma/hca": 1}), ["void"]),
        (container(nvidia=1), []),
        (container(nvidia=1) | sees("void"), []),
        (container(**{"nvidia.com/mig-1g.10gb": 1}), []),
        (container(**{"nvidia.com/a100-renamed": 1}), []),
        (container(**{"aliyun.com/gpu-mem": 4}), []),
        (PRIVILEGED | sees("all"), ["all"]),
        ({"securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}}, []),
        ({"securityContext": {"privileged": False, "capabilities": {"add": ["KILL"]}}}, ["void"]),
    ],
)
async def test_only_a_container_with_no_right_to_a_card_is_changed(details, values):
    assert shown(await hide(pod(container() | details))) == {"main": values}


async def test_the_nodes_own_programs_are_left_alone():
    label = {"app.kubernetes.io/managed-by": "gpu-operator"}
    nri = {"nvidia.cdi.k8s.io/container.main": "management.nvidia.com/gpu=all"}
    operand = pod(container() | PRIVILEGED, container("config"), labels=label, annotations=nri)
    volume = {"name": "v", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}
    plugin = pod(container() | {"volumeMounts": [{"name": "v"}]}, spec={"volumes": [volume]})
    for manifest in (operand, plugin, pod(spec={"schedulerName": "kai"})):
        assert await hide(manifest) == manifest
    assert shown(await hide(pod(labels=label))) == {"main": ["void"]}
    beside = pod(container() | PRIVILEGED, container("side"))
    assert shown(await hide(beside)) == {"main": [], "side": ["void"]}


async def test_a_failed_read_refuses_no_pod():
    claimant = container() | {"resources": {"claims": [{"name": "c"}]}}
    spec = {"resourceClaims": [{"name": "c", "resourceClaimName": "c"}], "nodeName": "n"}
    after = await hide(pod(claimant, container("gpu", nvidia=1), spec=spec))
    assert shown(after) == {"main": ["void"], "gpu": []}


async def test_cards_cannot_be_picked_by_mount_or_annotation():
    mount = {"name": "v", "mountPath": "/var/run/nvidia-container-devices/all"}
    assert "mounts the device list" in await hide(pod(container() | {"volumeMounts": [mount]}))
    picking = pod(annotations={"cdi.k8s.io/x": "nvidia.com/gpu=all"})
    assert "by hand" in await hide(picking)
    assert "by hand" in await hide(picking, old=pod())
    assert await hide(picking, old=picking) == picking
    assert shown(await hide(pod(annotations={"cdi.k8s.io/x": "example.com/nic=0"})))


def test_a_slice_pods_other_containers_are_hidden_by_the_call_that_cannot_be_skipped():
    others = (
        container("side"),
        container("habit") | sees("all"),
        container("mig", **{"nvidia.com/mig-1g.10gb": 1}) | sees("all"),
        container("root") | PRIVILEGED | sees("0"),
    )
    spec = {"initContainers": [container("init")]}
    mutation, after = admit(container(gpu=30) | sees("void"), *others, spec=spec)
    hidden = {name: ["void"] for name in ("init", "side", "habit")}
    assert shown(after) == hidden | {"main": [], "mig": [], "root": ["0"]}
    assert sum("'habit' asks for no GPU" in each for each in mutation.warnings) == 1


async def test_an_update_hides_only_new_debug_containers():
    old = pod(spec={"ephemeralContainers": [container("earlier")]})
    debuggers = [container("earlier"), container("new"), container("root") | PRIVILEGED]
    after = await hide(pod(spec={"ephemeralContainers": debuggers}), old)
    assert shown(after) == {"main": [], "earlier": [], "new": ["void"], "root": []}


@pytest.mark.parametrize("env", [[], [OTHER], [*sees("all")["env"], OTHER]])
async def test_the_manifest_can_be_applied_again(env):
    manifest = pod(container() | ({"env": env} if env else {}))
    stored = await hide(manifest)
    assert await hide(manifest, stored) == stored
    edited = pod(container() | {"env": [{"name": "B", "value": "2"}]})
    assert await hide(edited, stored) != stored


def test_doctor_names_the_pods_that_a_runtime_would_obey():
    def running(name, node, *containers, **spec):
        return decode(pod_manifest(name, *containers, spec={"nodeName": node, **spec}), NewPod)

    nodes = {"default": Attachment(obeys_any_pod=True), "k3s": Attachment(method="envvar")}
    pods = [
        running("old", "default"),
        running("by-class", "k3s", runtimeClassName="nvidia"),
        running("hidden", "default", container() | sees("void")),
        running("slice", "default", container(gpu=30)),
        running("runc", "k3s"),
        running("away", "cpu-node"),
    ]
    (finding,) = unhidden(pods, nodes)
    assert "not hidden from by-class and old." in finding.problem
