"""`explain` beside quotas, priorities, partitions and the pods that a workload has already."""

import json

import pytest
import yaml

from gpuslice.domain import names
from gpuslice.domain.card_models import MODELS
from gpuslice.domain.sharing import annotations as nos
from gpuslice.domain.sharing.geometry import Piece, Shape
from gpuslice.sim.cluster.admin import AdminError
from tests.stack import cards, container, pod_manifest
from tests.support import kinds
from tests.support.cluster import NAMESPACES, NODES, PODS, PRIORITY_CLASSES
from tests.support.kinds import priority_class
from tests.support.wait import eventually

DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
REPLICA_SETS = "/apis/apps/v1/namespaces/default/replicasets"
JOBS = "/apis/batch/v1/namespaces/default/jobs"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
QUOTAS = f"{NAMESPACES}/default/resourcequotas"
LIMIT_RANGES = f"{NAMESPACES}/default/limitranges"
URGENT = {"kind": "PriorityClass", "metadata": {"name": "explained-urgent"}, "value": 1000}
IS_URGENT = {"priorityClassName": "explained-urgent"}


@pytest.fixture
def pool(cluster):
    cluster.add_gpu_node("node", 16, 16)
    yield cluster
    for path in (DEPLOYMENTS, REPLICA_SETS, JOBS, LIMIT_RANGES):
        cluster.admin.request("DELETE", path, {"propagationPolicy": "Background"})
    cluster.admin.delete(f"{PRIORITY_CLASSES}?fieldSelector=metadata.name=explained-urgent")


@pytest.fixture
def explain(gpuslice, tmp_path):
    """The answers about a name, or about a file of these objects."""

    def run(*subjects):
        if not isinstance(subjects[0], str):
            (tmp_path / "file.yaml").write_text(yaml.safe_dump_all(subjects))
            subjects = ("-f", tmp_path / "file.yaml")
        result = gpuslice("explain", *subjects, "-ojson")
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


def workload(kind="Deployment", name="web", fields=None, spec=None, **amounts):
    template = {
        "metadata": {"labels": {"app": name}},
        "spec": {"containers": [container(**amounts)], **(spec or {})},
    }
    selector = {} if kind == "Job" else {"selector": {"matchLabels": {"app": name}}}
    own = {"template": template, **selector, **(fields or {})}
    return {"kind": kind, "metadata": {"name": name}, "spec": own}


def owned_by(owner):
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    return [reference | {key: owner["metadata"][key] for key in ("name", "uid")}]


def adopt(cluster, pod, owner, **labels):
    metadata = {"ownerReferences": owned_by(owner), "labels": labels}
    cluster.admin.patch(f"{PODS}/{pod}", {"metadata": metadata})


def replica_set(cluster, deployment, revision, *pods):
    """What the Deployment controller would have made."""
    manifest = workload("ReplicaSet", f"web-{revision}")
    manifest["metadata"] |= {
        "ownerReferences": owned_by(deployment),
        "annotations": {"deployment.kubernetes.io/revision": revision},
    }
    created = cluster.admin.create(REPLICA_SETS, manifest)
    for pod in pods:
        adopt(cluster, pod, created, **{"pod-template-hash": revision})


def test_a_quota_admits_as_many_pods_as_the_api_server_does(pool, explain):
    key = f"requests.{names.GPU_MEMORY}"
    pool.admin.create(QUOTAS, {"metadata": {"name": "gpus"}, "spec": {"hard": {key: "10Gi"}}})
    status = {"hard": {key: "10Gi"}, "used": {key: "1Gi"}}
    pool.admin.patch(f"{QUOTAS}/gpus/status", {"status": status})

    web, late = explain(
        workload(fields={"replicas": 3}, memory="4Gi"), pod_manifest("p", memory="2Gi")
    )
    assert (web["verdict"], len(web["placements"])) == ("does-not-fit", 2)
    assert f"the quota gpus has 1Gi of its 10Gi of {key} left" in web["advice"][0]
    assert late["verdict"] == "refused"

    pool.submit("one", memory="4Gi")
    pool.submit("two", memory="4Gi")
    with pytest.raises(AdminError, match="exceeded quota"):
        pool.submit("three", memory="4Gi")
    assert explain("two")[0]["verdict"] == "fits"


def test_a_files_own_policies_count_as_applied(pool, explain):
    def verdicts(*objects):
        return [told["verdict"] for told in explain(*objects)]

    def quota(hard, **scope):
        return {"kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": hard, **scope}}

    pod, urgent = pod_manifest("p", gpu=1), pod_manifest("u", gpu=1, spec=IS_URGENT)
    assert "there is no PriorityClass" in explain(urgent)[0]["summary"]
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["explained-urgent"]}
    scoped = quota({"pods": 0}, scopeSelector={"matchExpressions": [scope]})
    assert verdicts(URGENT, scoped, pod, urgent) == ["fits", "refused"]

    cpu = quota({"limits.cpu": 3})
    assert "which container main does not set" in explain(cpu, pod)[0]["summary"]
    limits = {"limits": [{"type": "Container", "max": {"cpu": 2}}]}
    ranges = {"kind": "LimitRange", "metadata": {"name": "r"}, "spec": limits}
    assert verdicts(cpu, ranges, pod, pod) == ["fits", "refused"]
    assert "allows at most 2 of cpu" in explain(ranges, pod_manifest("p", cpu=3))[0]["summary"]

    assert "'2GB' is not a quantity" in explain(pod_manifest("p", ram="2GB"))[0]["summary"]

    plain = workload(nvidia=1)
    labels = {names.CONVERT_NVIDIA_GPU: "true"}
    opted_in = {"kind": "Namespace", "metadata": {"name": "default", "labels": labels}}
    assert verdicts(plain) + verdicts(opted_in, plain) == ["does-not-fit", "fits"]


def test_the_victims_are_those_that_the_scheduler_then_evicts(pool, explain):
    priority_class(pool.admin, "explained-urgent", **URGENT)
    pool.place("alone", "node", 0, memory_gi=12, labels={"app": "low"})
    dearer = priority_class(pool.admin, "dearer", 1)
    for name in ("one", "two"):
        pool.place(name, "node", 1, memory_gi=6, labels={"app": "low"}, spec=dearer)
    pair = workload(fields={"replicas": 2}, spec=IS_URGENT, memory="8Gi")
    (told,) = explain(pair)
    assert (told["verdict"], told["evicts"]) == ("fits", ["default/alone"])
    never = URGENT | {"preemptionPolicy": "Never"}
    assert explain(never, pair)[0]["verdict"] == "does-not-fit"

    budget = {"selector": {"matchLabels": {"app": "low"}}, "maxUnavailable": 1}
    pool.admin.create(BUDGETS, {"metadata": {"name": "low"}, "spec": budget})
    status = {"observedGeneration": 1, "disruptionsAllowed": 1}
    pool.admin.patch(f"{BUDGETS}/low/status", {"status": status})
    (told,) = explain(workload(fields={"replicas": 3}, spec=IS_URGENT, memory="8Gi"))
    assert (len(told["placements"]), told["evicts"]) == (2, ["default/alone"])
    assert "a disruption budget" in told["advice"][-1]

    pool.submit("whole", gpu=100, spec=IS_URGENT)
    assert explain("whole")[0]["evicts"] == ["default/alone"]
    pool.start_scheduling()
    eventually(lambda: pool.pod("alone")["metadata"]["deletionTimestamp"])
    (told,) = explain("whole")
    assert (told["evicts"], told["summary"]) == (
        [],
        "would go to node, once terminating pods have gone",
    )


def test_partitions_that_would_be_made_count_as_room(pool, explain):
    def mig(name, profile, replicas):
        return workload(
            name=name, fields={"replicas": replicas}, **{f"nvidia.com/mig-{profile}": 1}
        )

    assert nos.PARTITIONING_LABEL in explain(mig("a", "2g.20gb", 1))[0]["advice"][0]
    pool.add_node("mig", labels={nos.PARTITIONING_LABEL: "mig"})
    card = nos.CardReport(uuid="GPU-mig", shape=0, used=(Piece("3g.40gb", 4),))
    report = nos.PartitionReport(shapes=(Shape(80, MODELS["a100-80gb"].mig),), cards=(card,))
    pool.admin.patch(
        f"{NODES}/mig", {"metadata": {"annotations": nos.status_patch({}, report, "")}}
    )

    half, small = explain(mig("a", "2g.20gb", 1), mig("b", "1g.10gb", 3))
    assert half["summary"] == "would go to mig, once the reconciler has had a card partitioned"
    assert small["summary"].startswith("has room for 2 of 3 pods, on mig")
    reasons = {each["nodes"][0]: each["reason"] for each in small["obstacles"]}
    assert reasons["mig"] == "has no card on which 1g.10gb is free or can be made"

    pool.publish("mig", cards("mig", 80))
    kinds.install(pool.admin, kinds.ELASTIC, "ElasticQuota")
    kinds.set_quota(pool.admin, "default", 0, 20)
    (limited,) = explain(mig("b", "1g.10gb", 3))
    assert limited["summary"].startswith("has room for 1 of 3 pods")
    assert "team default has 0.06 left of its max (cards: 0.2)" in str(limited)


def test_a_running_deployment_keeps_its_room_and_a_stalled_rollout_is_named(pool, explain):
    def web(memory="12Gi", image="busybox", **fields):
        manifest = workload(fields={"replicas": 2, **fields}, memory=memory)
        manifest["spec"]["template"]["spec"]["containers"][0]["image"] = image
        return manifest

    stored = pool.admin.create(DEPLOYMENTS, web())
    for minor in range(2):
        pool.place(f"old-{minor}", "node", minor, memory_gi=12)
    replica_set(pool, stored, "1", "old-0", "old-1")
    assert explain("deployment/web")[0]["verdict"] == "bound"
    assert explain(web("12288Mi"))[0]["summary"] == "already has all 2 pods bound, on node"
    assert explain(web(replicas=3))[0]["summary"] == "has room for 2 of 3 pods, on node"

    stalled, after = explain(web(image="newer"), pod_manifest("p", memory="8Gi"))
    assert stalled["summary"] == "stalls in its rollout, with 0 of 2 new pods"
    assert "maxSurge: 0" in stalled["advice"][0]
    assert after["verdict"] == "does-not-fit"
    for strategy in ({"rollingUpdate": {"maxSurge": 0}}, {"type": "Recreate"}):
        assert explain(web(image="newer", strategy=strategy))[0]["verdict"] == "fits"
    assert explain(web("4Gi"))[0]["verdict"] == "fits"
    assert "maxSurge" not in json.dumps(explain(web("20Gi")))

    pool.admin.patch(f"{DEPLOYMENTS}/web", web(image="newer"))
    pool.submit("new-0", memory="12Gi")
    replica_set(pool, stored, "2", "new-0")
    for name in ("deploy/web", "deployment.apps/web", "new-0"):
        (told,) = explain(name)
        assert told["verdict"] == "does-not-fit" and "maxSurge: 0" in told["advice"][0]


def test_a_job_needs_room_only_for_what_is_left(pool, explain, gpuslice):
    fields = {"parallelism": 3, "completions": 4}
    job = workload("Job", "train", fields, {"restartPolicy": "Never"}, memory="12Gi")
    stored = pool.admin.create(JOBS, job)
    pool.place("train-0", "node", 0, memory_gi=12)
    adopt(pool, "train-0", stored)
    assert explain("job/train")[0]["summary"] == "has room for 2 of 3 pods, on node"
    pool.admin.patch(f"{JOBS}/train/status", {"status": {"succeeded": 2}})
    assert explain("jobs/train")[0]["summary"] == "has room for all 2 pods, on node"
    assert "namespace default has no job absent" in gpuslice("explain", "job/absent").err

    pool.admin.create(NAMESPACES, {"metadata": {"name": "jobs"}})
    pool.admin.create(f"{NAMESPACES}/jobs/pods", pod_manifest("train", gpu=1))
    assert explain("jobs/train")[0]["subject"] == "pod jobs/train"


def test_daemons_go_to_each_node_and_no_replicas_take_no_room(pool, explain):
    pool.add_gpu_node("small", 4, labels={"size": "small"})
    (daemons,) = explain(workload("DaemonSet", memory="8Gi"))
    assert daemons["summary"] == "has room for 1 of 2 pods, on node"
    assert [each["nodes"] for each in daemons["obstacles"]] == [["small"]]

    idle, busy = explain(workload(fields={"replicas": 0}, gpu=200), pod_manifest("p", gpu=200))
    assert idle["summary"] == "makes no pod for now; one would go to node"
    assert busy["verdict"] == "fits"


@pytest.mark.parametrize(("operator", "node"), [("Exists", "small"), ("DoesNotExist", "node")])
def test_a_soft_affinity_outweighs_packing(pool, explain, operator, node):
    pool.add_gpu_node("small", 4, labels={"size": "small"})
    term = {
        "weight": 1,
        "preference": {"matchExpressions": [{"key": "size", "operator": operator}]},
    }
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
    (told,) = explain(pod_manifest("p", memory="4Gi", spec={"affinity": affinity}))
    assert told["summary"] == f"would go to {node}"
