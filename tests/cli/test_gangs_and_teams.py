"""What `status`, `explain` and `doctor` say of gangs and teams."""

import json

import pytest
import yaml

from gpuslice.domain import names
from tests.stack import pod_manifest
from tests.support import kinds
from tests.support.cluster import NAMESPACES
from tests.support.kinds import ELASTIC, gang, priority_class, set_quota


@pytest.fixture
def pool(cluster):
    for node in "abcd":
        cluster.add_gpu_node(node, *[80] * 8)
    return cluster


@pytest.fixture
def explain(gpuslice, tmp_path):
    def run(*objects):
        (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(objects))
        result = gpuslice("explain", "-f", tmp_path / "all.yaml")
        assert result.code == 0, result.err
        return result.said

    return run


def job(members, size=None, annotations=None, **details):
    stated = {names.GANG_SIZE: str(size or members)} | (annotations or {})
    pod = pod_manifest("train", annotations=stated, **details)
    spec = {"parallelism": members, "template": {"metadata": pod["metadata"], "spec": pod["spec"]}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": spec}


def test_explain_says_how_many_members_fit_and_never_to_wait_for_a_sibling(pool, gpuslice, explain):
    for index in range(6):
        pool.submit(f"train-{index}", gpu=800, annotations=gang("train", 6))
    summary = "waits for its gang default/train: 4 of 6 members fit; two more need 8 whole cards"
    said = gpuslice("explain", "train-2").said
    assert f"pod default/train-2 {summary}" in said
    assert "would not fit even if" in said and "once" not in said
    pool.admin.delete(f"{NAMESPACES}/default/pods")
    assert f"job train {summary}" in explain(job(6, gpu=800))
    assert "has room for all 4 pods" in explain(job(4, gpu=800))
    assert "has room for 4 of 6 pods" in explain(job(6, size=3, gpu=800))
    unganged = job(6, gpu=800)
    unganged["spec"]["template"]["metadata"]["annotations"] = {}
    assert "a new pod" not in explain(unganged)


def test_explain_names_the_pods_that_a_gang_waits_for_or_would_evict(pool, explain):
    pool.place("one", "a", 0), pool.place("two", "b", 0), pool.place("three", "b", 1)
    said = explain(job(3, gpu=800))
    assert "2 of 3 members fit; one more needs 8 whole cards" in said
    assert "The gang fits once default/one ends." in said
    said = explain(job(3, gpu=800, spec=priority_class(pool.admin, "urgent", 1_000)))
    assert "by evicting 1 pod of lower priority" in said and "Evicts default/one" in said


def test_explain_says_what_else_a_gang_lacks(pool, gpuslice, explain):
    said = explain(job(2, gpu=800, annotations={names.GANG_TOPOLOGY: "kubernetes.io/hostname"}))
    assert "the members must have one value of kubernetes.io/hostname" in said
    said = explain(job(2, gpu=10, annotations={names.GANG_TOPOLOGY: "rak"}))
    assert "no node has the label rak that its topology requires" in said
    assert "not a number of pods" in explain(job(2, size="many", gpu=10))

    label = {"scheduling.x-k8s.io/pod-group": "train"}
    pods = [pod_manifest(f"p{index}", gpu=100, labels=label) for index in range(2)]
    assert "there is no PodGroup default/train" in explain(*pods)
    group = {"apiVersion": ELASTIC, "kind": "PodGroup", "metadata": {"name": "train"}}
    assert "2 of 3 members are ready" in explain(*pods, group | {"spec": {"minMember": 3}})
    assert explain(*pods, group | {"spec": {"minMember": 2}}).count("would go to a") == 2

    pool.submit("worker", gpu=100, annotations=gang("mpi", 2))
    pool.submit("launcher", annotations=gang("mpi", 2), spec={"schedulerName": "volcano"})
    assert "volcano has yet to bind 1 member" in gpuslice("explain", "worker").said


def test_status_and_explain_show_each_teams_share(pool, gpuslice):
    kinds.install(pool.admin, ELASTIC, "ElasticQuota")
    pool.add_namespace("red")
    set_quota(pool.admin, "default", 100, 250)
    set_quota(pool.admin, "red", 3_200, 3_200)
    for node, size in (("a", 80), ("b", 80), ("c", 40)):
        pool.place(f"on-{node}", node, 0, memory_gi=size)
    said = gpuslice("status").said
    assert "BORROWED FAIR SHARE default cards 2.5 1 2.5 1.5 2.5 red cards 0 32 32 0 0" in said
    (team,) = json.loads(gpuslice("status", "-n", "default", "-o", "json").out)["teams"]
    assert team["limits"][0].items() >= {"used": 250, "min": 100, "borrowed": 150}.items()

    pool.submit("more", gpu=10)
    assert "waits: team default is at its max (cards: 2.5)" in gpuslice("explain", "more").said
    for size in (2, 4):
        for index in range(size):
            pool.submit_to("red", f"g{size}-{index}", gpu=800, annotations=gang(f"g{size}", size))
    said = gpuslice("explain", "red/g2-0").said
    assert "to take back its team's min" in said and "Evicts default/on-c" in said
    assert "Team red is under its min, but no borrowers" in gpuslice("explain", "red/g4-0").said


def test_the_size_that_is_advised_under_a_max_really_starts(cluster, gpuslice):
    kinds.install(cluster.admin, ELASTIC, "ElasticQuota")
    set_quota(cluster.admin, "default", 0, 50)
    cluster.add_gpu_node("a", 16)
    cluster.start_scheduling()
    claim = {"name": "v", "persistentVolumeClaim": {"claimName": "data"}}
    cluster.submit("claims", memory="1Gi", shared=1, spec={"volumes": [claim]})
    cluster.submit("large", memory="12Gi", core=80, shared=1)
    assert "max" in cluster.why_waiting("large")
    assert "waits for its volume claim data, which does not" in gpuslice("explain", "claims").said
    size = f"{names.GPU_CORE}: 50, {names.GPU_MEMORY}: 8Gi"
    assert f"This would fit now: {size}" in gpuslice("explain", "large").said
    assert cluster.run("advised", memory="8Gi", core=50, shared=1)["spec"]["nodeName"] == "a"


def test_doctor_reports_a_gang_stuck_part_bound_and_a_malformed_quota(pool, gpuslice):
    def problems(check):
        checks = json.loads(gpuslice("doctor", "-o", "json").out)
        return [
            it["problem"] for each in checks if each["name"] == check for it in each["findings"]
        ]

    pool.place("job-0", "a", 0, annotations=gang("job", 2))
    (problem,) = problems("gangs")
    assert "Gang default/job is stuck part-bound" in problem and "1 of its 2 members" in problem
    pool.place("job-1", "a", 1, annotations=gang("job", 2))
    assert problems("gangs") == []

    kinds.install(pool.admin, ELASTIC, "ElasticQuota")
    set_quota(pool.admin, "default", 200, 100)
    assert "min of cards (2) is above its max (1)" in problems("quotas")[0]


def test_doctor_and_explain_name_a_pod_groups_fields_that_have_no_effect(pool, gpuslice, explain):
    kinds.install(pool.admin, ELASTIC, "PodGroup")
    spec = {"minMember": 1, "scheduleTimeoutSeconds": 10}
    for name in ("ours", "unused"):
        kinds.apply(pool.admin, ELASTIC, "PodGroup", name, spec)
    labels = {"scheduling.x-k8s.io/pod-group": "ours"}
    pool.place("job-0", "a", 0, labels=labels)
    warning = "These fields of PodGroup default/ours have no effect: spec.scheduleTimeoutSeconds."
    said, pod = gpuslice("doctor").said, pod_manifest("job-1", gpu=100, labels=labels)
    assert warning in said and "unused" not in said
    assert warning in explain(pod)
    mended = {"apiVersion": ELASTIC, "kind": "PodGroup", "metadata": {"name": "ours"}}
    assert "no effect" not in explain(mended | {"spec": {"minMember": 1}}, pod)


def test_explain_takes_a_gangs_size_from_the_workload_in_the_file(pool, explain):
    assert "4 of 5 members fit" in explain(job(5, "all", gpu=800))
