"""The webhook, called by the real API server."""

import httpx
import pytest

from gpuslice.domain import names
from gpuslice.sim.cluster import AdminError
from tests.stack import container, limits, pod_manifest
from tests.support.cluster import NAMESPACES
from tests.support.wait import eventually

UNSET = {"schedulerName": None}


def admit(stack, *containers, namespace="default", spec=UNSET, **details):
    manifest = pod_manifest("p", *containers, spec=spec, **details)
    return stack.admin.create(f"{NAMESPACES}/{namespace}/pods?dryRun=All", manifest)


def refusal(stack, *containers, **details):
    with pytest.raises(AdminError) as refused:
        admit(stack, *containers, **details)
    return refused.value.message


def limits_of(pod):
    resources = pod["spec"]["containers"][0]["resources"]
    assert resources["requests"] == resources["limits"]
    return resources["limits"]


def test_valid_forms_become_the_normal_one(stack):
    stack.start_webhook()
    pod = admit(stack, gpu=30, cpu=2)
    assert limits_of(pod) == limits(core=30, ratio=30, shared=1, cpu=2)
    assert pod["spec"]["schedulerName"] == "gpuslice"
    assert limits_of(admit(stack, gpu=200)) == limits(core=200, ratio=200, shared=2)
    assert limits_of(admit(stack, memory="8Gi")) == limits(memory="8Gi", shared=1)
    assert limits_of(admit(stack, **{"kubernetes.io/gpu-memory-ratio": 5})) == limits(
        ratio=5, shared=1
    )
    only_requests = container() | {"resources": {"requests": limits(ratio=10)}}
    assert limits_of(admit(stack, only_requests)) == limits(ratio=10, shared=1)

    inits = [container("side", sidecar=True, ratio=10), container("plain")]
    spec = {"initContainers": inits, "schedulerName": "koord-scheduler"}
    spec = admit(stack, spec=spec)["spec"]
    assert [each["resources"].get("limits") for each in spec["initContainers"]] == [
        limits(ratio=10, shared=1),
        None,
    ]
    assert spec["schedulerName"] == "gpuslice"
    assert admit(stack, cpu=1)["spec"]["schedulerName"] == "default-scheduler"

    # A running pod's YAML, applied again.
    copied = {names.ALLOCATION: "{}", names.KOORDINATOR_ALLOCATION: "{}", "kept": "yes"}
    again = admit(stack, spec=pod["spec"], annotations=copied)
    assert (again["metadata"]["annotations"], again["spec"]) == ({"kept": "yes"}, pod["spec"])


def test_nvidia_gpu_is_converted_for_those_who_opt_in(stack):
    stack.start_webhook()
    opt_in, opt_out = {names.CONVERT_NVIDIA_GPU: "true"}, {names.CONVERT_NVIDIA_GPU: "false"}
    stack.admin.create(NAMESPACES, {"metadata": {"name": "team", "labels": opt_in}})
    for details in ({"spec": {}}, {"labels": opt_in}, {"namespace": "team"}):
        assert limits_of(admit(stack, nvidia=2, **details)) == limits(core=200, ratio=200, shared=2)
    for details in ({}, {"namespace": "team", "labels": opt_out}):
        pod = admit(stack, nvidia=2, **details)
        assert limits_of(pod) == limits(nvidia=2)
        assert pod["spec"]["schedulerName"] == "default-scheduler"
    assert limits_of(admit(stack, nvidia=0, namespace="team")) == limits(nvidia=0)


def test_refusals_say_what_to_write(stack):
    stack.start_webhook()
    assert "16384 is bytes; did you mean 16384Mi?" in refusal(stack, memory=16384)
    assert "did you mean 500Mi?" in refusal(stack, memory="500m")
    assert "0 asks for nothing" in refusal(stack, ratio=0)
    assert "remove nodeName" in refusal(stack, gpu=30, spec={"nodeName": "n"})
    assert "not one of" in refusal(stack, gpu=30, annotations={names.NODE_POLICY: "pack"})
    uneven = {"resources": {"requests": limits(gpu=10), "limits": limits(gpu=30)}}
    assert "differ" in refusal(stack, container() | uneven)

    def sees(value):
        return {"env": [{"name": names.VISIBLE_DEVICES_ENV, "value": value}]}

    assert "sets NVIDIA_VISIBLE_DEVICES" in refusal(stack, container(gpu=30) | sees("0,1"))
    assert "'side' sets" in refusal(stack, container(gpu=30), container("side") | sees("0"))
    assert admit(stack, container(gpu=30), container("side") | sees("void"))
    mount = {"name": "v", "mountPath": "/var/run/nvidia-container-devices/all"}
    assert "device list" in refusal(stack, container(gpu=30) | {"volumeMounts": [mount]})
    assert "by hand" in refusal(stack, gpu=30, annotations={"cdi.k8s.io/x": "nvidia.com/gpu=all"})


def test_no_spelling_slips_past_a_quota(stack):
    def quota(namespace, hard):
        path = f"{NAMESPACES}/{namespace}/resourcequotas"
        stack.admin.create(NAMESPACES, {"metadata": {"name": namespace}})
        stack.admin.create(path, {"metadata": {"name": "gpu"}, "spec": {"hard": hard}})
        # The quota controller's part; the API server itself does the charging.
        used = dict.fromkeys(hard, "0")
        stack.admin.patch(f"{path}/gpu/status", {"status": {"hard": hard, "used": used}})
        return {"namespace": namespace, "spec": {}}

    def twice(**amounts):
        return container("a", **amounts), container("b", **amounts)

    def over_quota(*containers, **details):
        def refused():
            try:
                admit(stack, *containers, **details)
            except AdminError as error:
                return "exceeded quota" in error.message

        return eventually(refused)

    stack.start_webhook()
    in_bytes = quota("bytes", {f"requests.{names.GPU_MEMORY}": "24000Mi"})
    assert over_quota(*twice(memory="16000Mi"), **in_bytes)
    assert over_quota(shared=2, memory="32000Mi", **in_bytes)
    for amounts in ({"ratio": 40}, {"gpu": 40}, {"nvidia": 1}, {"shared": 2, "ratio": 80}):
        assert f"so write {names.GPU_MEMORY} " in refusal(stack, *twice(**amounts), **in_bytes)
    assert admit(stack, *twice(memory="12000Mi"), **in_bytes)

    in_percent = quota("percent", {f"requests.{names.GPU_MEMORY_RATIO}": "60"})
    for amounts in ({"ratio": 40}, {"gpu": 40}, {"nvidia": 1}, {"kubernetes.io/gpu": 40}):
        assert over_quota(*twice(**amounts), **in_percent)
    with_init = in_percent | {"spec": {"initContainers": [container("cpu-only")]}}
    assert over_quota(*twice(ratio=40), **with_init)
    assert f"so write {names.GPU_MEMORY_RATIO}" in refusal(stack, memory="1Gi", **in_percent)

    in_compute = quota("compute", {f"requests.{names.GPU_CORE}": "60"})
    assert f"so add {names.GPU_CORE}" in refusal(stack, ratio=100, **in_compute)
    for key in (names.GPU, names.NVIDIA_GPU):
        blind = quota(key.split(".")[0], {f"requests.{key}": "1"})
        for amounts in ({"nvidia": 4}, {"gpu": 400}, {"memory": "8Gi"}):
            assert "cannot count GPU slices" in refusal(stack, **amounts, **blind)


def test_bad_input(stack):
    webhook = stack.start_webhook()
    url = f"https://127.0.0.1:{stack.webhook_port}/mutate"
    deep = b'{"request":{"uid":"u","object":{"x":' + b"[" * 99_999 + b"]" * 99_999 + b"}}}"
    with httpx.Client(verify=False, trust_env=False) as client:
        for body, status in (
            (b"{", 400),
            (b'{"request":{"uid":"u","object":{"spec":[]}}}', 400),
            (b'{"request":{"uid":"u","namespace":"../x","object":{}}}', 400),
            (deep, 400),
            (b" " * (9 << 20), 413),
        ):
            reply = client.post(url, content=body)
            assert (reply.status_code, bool(reply.json()["Error"])) == (status, True)
    assert admit(stack, gpu=30)
    assert "Traceback" not in webhook.output()
