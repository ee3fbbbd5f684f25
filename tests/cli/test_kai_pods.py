"""KAI's pods through the chart's rules and roles, the real API server and `explain`."""

import pytest

from gpuslice.domain import names
from gpuslice.domain.gang_topology import KAI_REQUIRED
from gpuslice_extender.webhook.peers import ALIYUN, KAI
from tests.cli.test_explain_workloads import DEPLOYMENTS, REPLICA_SETS, explain  # noqa: F401
from tests.install.chart import render
from tests.stack import limits, pod_manifest
from tests.support.cluster import PODS, PRIORITY_CLASSES
from tests.support.kinds import priority_class
from tests.support.wait import eventually
from tests.support.workloads import manifest
from tests.webhook.test_chart import VOID, install, limits_of, pod  # noqa: F401

QUEUE, HALF = names.TEAM_LABELS[1], {"gpu-fraction": "0.5"}


def for_kai(name="p", **details):
    return pod(name, scheduler="kai-scheduler", **details)


def replicated(kind, name, template, **metadata):
    own = {"metadata": template["metadata"] | {"labels": {"app": name}}, "spec": template["spec"]}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": own}
    return manifest("apps/v1", kind, name, spec, **metadata)


def owned_by(owner):
    keys = {key: owner["metadata"][key] for key in ("name", "uid")}
    return [keys | {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True}]


@pytest.fixture
def admin(cluster):
    yield cluster.admin
    for path in (DEPLOYMENTS, REPLICA_SETS):
        cluster.admin.request("DELETE", path, {"propagationPolicy": "Background"})
    cluster.admin.delete(f"{PRIORITY_CLASSES}?fieldSelector=metadata.name=inference")


def test_the_webhook_may_look_for_each_peer():
    rules = render()["ClusterRole", "gpuslice-webhook-peers"]["rules"]
    for peer in (KAI, ALIYUN):
        (rule,) = (it for it in rules if it["resources"] == [peer.resource.plural])
        assert rule["resourceNames"] == [name for name, _ in peer.workloads]


def test_kais_pods_are_taken_over_where_it_is_not_installed(install, admin):  # noqa: F811
    chart = install()
    priority_class(admin, "inference", 125)
    template = for_kai(annotations=HALF)
    top = admin.create(DEPLOYMENTS, replicated("Deployment", "d", template, labels={QUEUE: "red"}))
    below = replicated("ReplicaSet", "d-1", template, ownerReferences=owned_by(top))
    template["metadata"]["ownerReferences"] = owned_by(admin.create(REPLICA_SETS, below))
    stored = eventually(lambda: limits_of(it := chart.try_out(template)[0]) and it)
    assert limits_of(stored) == limits(ratio=50, shared=1)
    assert stored["metadata"]["labels"] == {QUEUE: "red", names.PREEMPTIBLE: "false"}
    assert (stored["spec"]["schedulerName"], stored["spec"]["priority"]) == ("gpuslice", 125)

    manifests = (
        for_kai("cpu"),
        for_kai("half", annotations=HALF, labels={"priorityClassName": "inference"}),
        for_kai("whole", nvidia=1),
        pod("ali", labels={"aliyun.com/gpu-count": "2"}, **{"aliyun.com/gpu-mem": 4}),
    )
    for each, flags in zip(manifests, [(), ("--server-side",)] * 2, strict=True):
        first, _ = chart.kubectl(each, "apply", *flags)
        second, error = chart.kubectl(each, "apply", *flags)
        assert second and second["spec"] == first["spec"], error
        assert first["spec"]["schedulerName"] == names.SCHEDULER_NAME
    mistaken = replicated("Deployment", "e", for_kai(annotations={"gpu-memory": "2Gi"}))
    assert "did you mean 2048" in chart.try_out(mistaken)[1]

    chart.webhook.kill()
    assert chart.try_out(for_kai())[0]
    for each in (for_kai(nvidia=1), pod(annotations=HALF)):
        assert "failed calling webhook" in chart.try_out(each)[1]


def test_kais_pods_are_left_alone_where_it_is_installed(install, admin, explain):  # noqa: F811
    admin.create(DEPLOYMENTS, replicated("Deployment", "kai-operator", pod()))
    chart = install()
    eventually(lambda: "KAI or Run:ai is installed" in chart.try_out(pod(annotations=HALF))[1])
    stored, told = chart.kubectl(for_kai(annotations=HALF), "create")
    assert (stored["spec"]["schedulerName"], limits_of(stored), told) == ("kai-scheduler", None, "")
    assert "env" not in stored["spec"]["containers"][0]
    assert "default/kai-operator" in str(explain("p")[0]["advice"])
    assert explain(for_kai(nvidia=1)) == []
    pinned = admin.create(f"{PODS}?dryRun=All", for_kai("pinned", spec={"nodeName": "n"}))
    assert pinned["spec"]["containers"][0]["env"] == [VOID]


def test_explain_names_no_node_for_another_schedulers_pod(cluster, explain, gpuslice):  # noqa: F811
    cluster.add_gpu_node("node", 16)
    for name in ("kai-scheduler", "volcano"):
        cluster.submit(name, spec={"schedulerName": name})
        (told,) = explain(name)
        assert told["summary"] == f"waits for the scheduler {name}"
    assert "Create the pod again" in str(explain("kai-scheduler")[0]["advice"])
    assert "nothing will place default/kai-scheduler." in gpuslice("doctor").said
    assert explain(pod(scheduler="volcano")) == []
    cluster.submit("ali", **{"aliyun.com/gpu-mem": 4})
    (told,) = explain("ali")
    assert "not the GPU" not in told["summary"] and "aliyun.com/gpu-mem" in str(told["obstacles"])


def test_explain_tries_a_job_as_the_gang_in_one_rack_that_kai_would_make(cluster, explain):  # noqa: F811
    for rack in "ab":
        cluster.add_gpu_node(rack, 16, labels={"rack": rack})

    def verdicts(**metadata):
        template = {"spec": for_kai(nvidia=1)["spec"]}
        job = manifest("batch/v1", "Job", "j", {"parallelism": 2, "template": template}, **metadata)
        return [it["verdict"] for it in explain(job)]

    assert verdicts() == ["fits"]
    assert verdicts(annotations={KAI_REQUIRED: "rack"}) == ["does-not-fit"]
    (told,) = explain(pod_manifest("p", annotations={"gpu-memory": "2000"}))
    assert [it["memoryBytes"] for it in told["placements"]] == [2000 << 20]
