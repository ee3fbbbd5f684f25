"""Ray, Kubeflow Trainer and Kueue come to count a slice rightly, or are refused."""

import re

import jsonpatch
import msgspec
import pytest
import yaml

from gpuslice.domain import names
from gpuslice.domain.request import RequestError
from gpuslice_extender.webhook.kueue import ClusterQueue, Configuration
from gpuslice_extender.webhook.ray import count_for_autoscaler
from gpuslice_extender.webhook.trainer import count_processes, keep_count
from tests.docs.pages import CHECKOUT, PAGES, blocks
from tests.stack import container
from tests.support.workloads import ray_cluster, runtime, train_job
from tests.webhook.test_peers import admit

RAY_NODE = {"ray.io/is-ray-node": "yes"}


def started(flag, labels=RAY_NODE, **amounts):
    """The commands that the pod is stored with."""
    command = f"ray start --address=head:6379  --block  {flag}  --resources='{{\"a\":30}}' "
    own = {
        "args": [f"warm --num-gpus=30 && ulimit -n 65536; {command}"],
        # The first is dropped, which moves the second.
        "env": [
            {"name": names.VISIBLE_DEVICES_ENV, "value": "all"},
            {"name": "KUBERAY_GEN_RAY_START_CMD", "value": command},
        ],
    }
    (ray,) = admit(container(**amounts) | own, labels=labels)[1]["spec"]["containers"]
    assert ray["args"] == [f"warm --num-gpus=30 && ulimit -n 65536; {ray['env'][-1]['value']}"]
    return ray["env"][-1]["value"].split("  ")[2]


@pytest.mark.parametrize(
    ("written", "amounts", "stored"),
    [
        ("--num-gpus=30", {"gpu": 30}, "--num-gpus=1"),
        ("--num-gpus=200", {"gpu": 200}, "--num-gpus=2"),
        ("--num-gpus 60", {"gpu": 60, "shared": 3}, "--num-gpus 3"),
        ("--num-gpus=30", {"kubernetes.io/gpu": 30}, "--num-gpus=1"),
        ("--num-gpus=0", {"gpu": 30}, "--num-gpus=0"),
        ("--num-gpus=1", {"gpu": 200}, "--num-gpus=1"),
        ("--num-cpus=30", {"memory": "8Gi"}, "--num-cpus=30"),
        ("--num-gpus=4", {"nvidia": 1}, "--num-gpus=4"),
    ],
)
def test_ray_is_told_of_no_more_gpus_than_its_pod_has_cards(written, amounts, stored):
    assert started(written, **amounts) == stored


def test_only_kuberays_pods_have_their_command_changed():
    assert started("--num-gpus=30", labels={}, gpu=30) == "--num-gpus=30"


def counted(cluster, stored=None):
    patch, warnings = count_for_autoscaler(cluster["spec"], stored and stored["spec"])
    (group,) = jsonpatch.apply_patch(cluster, patch)["spec"]["workerGroupSpecs"]
    return group.get("rayStartParams", {}) | group.get("resources", {}), warnings


def test_rays_autoscaler_is_given_the_cards_of_each_group():
    one = {"rayStartParams": {"num-gpus": "1"}}
    assert counted(ray_cluster(memory="8Gi")) == ({"num-gpus": "1"}, [])
    assert counted(ray_cluster(one, gpu=200)) == ({"num-gpus": "1"}, [])
    assert counted(ray_cluster({"resources": {"CPU": "4"}}, gpu=200))[0] == {"CPU": "4", "GPU": "2"}
    assert counted(ray_cluster(nvidia=2)) == counted(ray_cluster(cpu=1)) == ({}, [])
    # The manifest is applied again, or the stored object is edited.
    stored = ray_cluster(one, gpu=30)
    assert counted(ray_cluster(gpu=30), stored) == ({"num-gpus": "1"}, [])
    assert counted(ray_cluster(one, gpu=200), stored) == ({"num-gpus": "2"}, [])


def test_scaling_an_older_ray_cluster_changes_nothing_else_in_it():
    parameters, (warning,) = counted(ray_cluster({"replicas": 5}, gpu=30), ray_cluster(gpu=30))
    assert parameters == {} and 'rayStartParams.num-gpus to "1"' in warning


def processes(job, its_runtime):
    patched = jsonpatch.apply_patch(job, count_processes(job["spec"], its_runtime))
    assert jsonpatch.apply_patch(job, keep_count(job["spec"], patched["spec"])) == patched
    return patched["spec"]["trainer"].get("numProcPerNode")


@pytest.mark.parametrize(
    ("job", "its_runtime", "count"),
    [
        (train_job("mpi", gpu=200), runtime("mpi"), 2),
        (train_job("mpi", memory="8Gi"), runtime("mpi"), 1),
        (train_job("mpi"), runtime("mpi", gpu=30), 1),
        (train_job("mpi", {"numProcPerNode": 4}, gpu=30), runtime("mpi"), 4),
        (train_job("mpi", gpu=30), runtime("mpi", {"numProcPerNode": 4}), None),
        (train_job("mpi", nvidia=2), runtime("mpi"), None),
        (train_job("torch", gpu=30), runtime("torch"), None),
        (train_job("torch", {"command": ["tune", "run"]}, gpu=30), runtime("torch"), 1),
        (train_job("xgboost", nvidia=2), runtime("xgboost"), None),
        (train_job("xgboost", cpu=2), runtime("xgboost", gpu=30), None),
    ],
)
def test_trainer_runs_a_process_for_each_card(job, its_runtime, count):
    assert processes(job, its_runtime) == count


@pytest.mark.parametrize("framework", ["xgboost", "flux"])
def test_a_count_that_trainer_lets_nobody_override_is_refused(framework):
    with pytest.raises(RequestError, match=r"reads koordinator.sh/gpu: 200 .* nvidia.com/gpu: 2"):
        processes(train_job(framework, gpu=200), runtime(framework))


def objection(resources, *covered, frameworks=("deployment",), **amounts):
    written = {"resources": resources, "integrations": {"frameworks": frameworks}}
    demand = admit(labels={names.CONVERT_NVIDIA_GPU: "true"}, **amounts)[0].demand
    queue = ClusterQueue("red", frozenset(covered))
    return queue.objection(demand, msgspec.convert(written, Configuration))


def test_the_transformations_that_a_refusal_names_end_it():
    why = objection({}, "cpu", names.NVIDIA_GPU, nvidia=2)
    assert "ClusterQueue red would never admit it" in why
    entries = yaml.safe_load(f"[{re.search('{.*}', why)[0]}]")
    assert [it["outputs"] for it in entries if "outputs" in it] == [{names.NVIDIA_GPU: "10m"}]
    assert objection({"transformations": entries}, names.NVIDIA_GPU, nvidia=2) is None
    retained = [it | {"strategy": "Retain"} for it in entries]
    assert objection({"transformations": retained}, names.NVIDIA_GPU, nvidia=2)


def test_a_queue_may_cover_a_slice_or_pass_it_over_but_not_lose_its_gpu_quota():
    ignoring = {"quotaCheckStrategy": "IgnoreUndeclared"}
    assert objection({}, names.GPU_MEMORY, names.GPU_SHARED, memory="8Gi") is None
    assert objection({"excludeResourcePrefixes": ["koordinator.sh/"]}, "cpu", gpu=30) is None
    assert objection({}, "cpu", frameworks=["batch/job"], gpu=30) is None
    assert objection(ignoring, "cpu", gpu=30) is None
    assert objection(ignoring, names.GPU_MEMORY_RATIO, gpu=30) is None
    assert "would not count its GPUs" in objection(ignoring, names.NVIDIA_GPU, nvidia=1)


def test_the_manuals_configurations_count_every_slice_that_they_claim_to():
    page = PAGES[CHECKOUT / "docs" / "kueue.md"]
    cards, memory = (yaml.safe_load(it)["resources"] for it in blocks("yaml", page)[:2])
    for amounts in ({"nvidia": 2}, {"gpu": 30}):
        assert objection(cards, names.NVIDIA_GPU, **amounts) is None
        assert objection(memory, "example.com/gpu-memory", **amounts) is None
    assert objection(memory, "example.com/gpu-memory", memory="8Gi", core=10) is None
    assert names.GPU_MEMORY in objection(cards, names.NVIDIA_GPU, memory="8Gi")
