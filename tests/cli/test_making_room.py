"""What the rules of eviction need from a real cluster, and what `explain` says of them.

A cluster with controllers is slow to start, so each test plays several scenes.
"""

import time
from threading import Timer
from types import SimpleNamespace

import pytest

from gpuslice.domain import names
from gpuslice.domain.gang_topology import PREFERRED_TOPOLOGY
from gpuslice.kube.autoscalers import DO_NOT_DISRUPT, HOSTNAME
from gpuslice.reports import snapshot
from tests.cli.tenants import Tenants
from tests.extender.test_needs import apart
from tests.support import kinds
from tests.support.cluster import NAMESPACES

SPREAD = {names.NODE_POLICY: "spread"}


@pytest.fixture
def control_plane(plane_with_controllers):
    return plane_with_controllers


@pytest.fixture
def tenants(cluster, gpuslice, tmp_path):
    return Tenants(cluster, gpuslice, tmp_path)


def test_teams_get_their_mins(tenants, proxy, gpuslice):
    kinds.set_quota(tenants.admin, "red", 100, 800)
    kinds.set_quota(tenants.admin, "blue", 200, 800)
    tenants.label("default", names.QUOTA_EXEMPT, "true")
    extender = tenants.stack.start_scheduling(kubeconfig=proxy.kubeconfig)
    a_namespace_with_no_quota_borrows_unless_it_is_exempt(tenants, proxy)
    a_label_and_a_teams_min_runtime_protect(tenants)
    a_new_node_goes_to_the_team_that_has_least(tenants, gpuslice)
    a_cleared_node_is_kept_from_replacements_through_a_restart(tenants, extender)


def a_namespace_with_no_quota_borrows_unless_it_is_exempt(tenants, proxy):
    tenants.scene(a=2)
    budget = {"metadata": {"name": "idle"}, "spec": {"minAvailable": 1, "selector": {}}}
    budgets = "/apis/policy/v1/namespaces/red/poddisruptionbudgets"
    tenants.admin.create(budgets, budget)
    tenants.add("default/guest", 2, spec=tenants.urgent), tenants.run(guest=2)
    assert "exempt from quotas give nothing back: default" in tenants.add("blue/owner")
    tenants.waiting("owner")
    tenants.label("default", names.QUOTA_EXEMPT, None)
    tenants.run(owner=1, guest=1)
    (event,) = tenants.until(lambda: tenants.stack.events("Reclaimed"))
    assert "for a pod in namespace blue of team blue" in event
    assert [it for it in proxy.requests if "/red/pod" in it] == []
    tenants.admin.delete(budgets)
    wide = tenants.add("blue/wide", 2, annotations={names.GANG_SIZE: "2"})
    assert "Team blue would be borrowing" in wide


def a_label_and_a_teams_min_runtime_protect(tenants):
    def set_min_runtime(text):
        path = f"{kinds.path_of(kinds.ELASTIC, 'ElasticQuota', 'red')}/gpus"
        tenants.admin.patch(path, {"metadata": {"annotations": {names.MIN_RUNTIME: text}}})

    tenants.scene(b=2), set_min_runtime("1h")
    foretold = tenants.add("red/safe", 2, labels={names.PREEMPTIBLE: "false"})
    assert "must fit inside team red's min" in foretold
    tenants.run(safe=1), tenants.add("red/young"), tenants.run(young=1)
    marks = [
        it["metadata"].get("annotations", {}).get(names.PROTECTED) for it in tenants.pods("safe")
    ]
    assert sorted(marks, key=bool) == [None, "true"]
    foretold = tenants.add("blue/owed", 2)
    assert "not preemptible" in foretold and "has not had its minimum run time" in foretold
    tenants.waiting("owed"), set_min_runtime(None)
    tenants.run(safe=1, young=0, owed=1)


def a_new_node_goes_to_the_team_that_has_least(tenants, gpuslice):
    tenants.scene(c=4)
    tenants.add("red/rich", 2), tenants.add("blue/poor", 2), tenants.run(rich=2, poor=2)
    tenants.add("red/older"), tenants.waiting("older")
    tenants.add("blue/younger")
    name = tenants.waiting("younger")["name"]
    assert f"blue/{name} would go to new-1" in gpuslice("explain", "--add-node", "a100:1").said


def a_cleared_node_is_kept_from_replacements_through_a_restart(tenants, extender):
    tenants.scene(d=4)
    tenants.add("red/other"), tenants.run(other=1)
    tenants.add("default/filler", 2), tenants.run(filler=2)
    tenants.stuck = {tenants.pods("filler")[0]["metadata"]["name"]}
    fillers = {"matchLabels": {"app": "filler"}}
    shy = apart(labelSelector=fillers, topologyKey=HOSTNAME, namespaceSelector={})
    assert "by evicting 2 pods to take back its team's min" in tenants.add("blue/shy", spec=shy)
    tenants.run(filler=0)
    assert tenants.waiting("shy")["uid"] in tenants.kept_on("d")
    extender.kill(), tenants.stack.start_extender()
    assert "has room, which is kept for the waiting pod blue/shy" in tenants.explain("filler")
    assert not tenants.stack.fits("d", gpu=10)
    tenants.stuck = set()
    tenants.run(shy=1, other=1, filler=0)
    tenants.until(lambda: not tenants.kept_on("d"))
    assert tenants.evicted("filler") == {"Reclaimed": 2}


def test_jobs_survive_and_marks_hold(tenants, gpuslice, monkeypatch):
    extender = tenants.stack.start_scheduling("--move-after=1")
    an_elastic_job_shrinks_before_one_with_its_own_terms_goes(tenants)
    a_gang_evicts_for_another_device(tenants)
    a_drained_gang_starts_afresh_on_another_rack(tenants, gpuslice)
    a_gang_that_consents_moves_whole_and_drain_can_wait_for_a_job(tenants, gpuslice)
    a_mark_overrules_a_namespaces_consent(tenants, gpuslice)
    a_new_leader_counts_the_wait_so_far(tenants, extender)
    an_overdue_victim_is_named(tenants, gpuslice, monkeypatch)


def an_elastic_job_shrinks_before_one_with_its_own_terms_goes(tenants):
    tenants.scene(a=4)
    (
        tenants.add("red/elastic", 3, job={}, annotations={names.GANG_SIZE: "2"}),
        tenants.run(elastic=3),
    )
    tenants.add("red/frail", job={"backoffLimit": 0}), tenants.run(frail=1)
    assert "Evicts red/elastic-" in tenants.add("blue/urgent", spec=tenants.urgent)
    tenants.run(urgent=1, elastic=2, frail=1)
    assert (tenants.evicted("elastic"), tenants.failures("red/elastic")) == ({"Preempted": 1}, 0)


def a_gang_evicts_for_another_device(tenants):
    nic = {"example.com/nic": 1}
    tenants.scene({"example.com/nic": "2"}, b=8)
    tenants.add("red/wired", 2, **nic), tenants.add("red/plain"), tenants.run(wired=2, plain=1)
    gang = {names.GANG_SIZE: "2"}
    foretold = tenants.add("blue/pair", 2, spec=tenants.urgent, annotations=gang, **nic)
    assert "by evicting 2 pods of lower priority" in foretold and "Would get" in foretold
    tenants.run(pair=2, wired=0, plain=1)
    assert tenants.evicted("wired") == {"Preempted": 2}


def a_drained_gang_starts_afresh_on_another_rack(tenants, gpuslice):
    def nodes():
        return sorted(it["spec"].get("nodeName", "") for it in tenants.pods("train"))

    tenants.scene(x1=1, x2=1, y1=1, y2=1)
    gang = {names.GANG_SIZE: "2", names.GANG_TOPOLOGY: "rack"}
    tenants.add("red/train", 2, job={}, annotations=gang, spec={"terminationGracePeriodSeconds": 0})
    tenants.run(train=2)
    before = nodes()
    assert gpuslice("drain", before[0], "--force").code == 0
    tenants.until(lambda: sorted(before + nodes()) == ["x1", "x2", "y1", "y2"])
    assert tenants.evicted("train") == {"Drained": 1, "GangReleased": 1}
    assert tenants.failures("red/train") == 0


def a_gang_that_consents_moves_whole_and_drain_can_wait_for_a_job(tenants, gpuslice):
    def pods():
        return [it for it in tenants.pods("tune") if "deletionTimestamp" not in it["metadata"]]

    def nodes():
        return sorted(it["spec"].get("nodeName", "") for it in pods())

    tenants.scene(v1=1, v2=1, w1=1, w2=1)
    gang = {names.GANG_SIZE: "2", names.GANG_TOPOLOGY: "rack", PREFERRED_TOPOLOGY: "rak"}
    details = {"labels": {names.MOVABLE: "true"}, "spec": {"terminationGracePeriodSeconds": 0}}
    foretold = tenants.add("red/tune", 2, job={}, annotations=gang, **details)
    unknown = "no node has the label rak that its topology prefers (did you mean rack?)"
    assert unknown in foretold
    tenants.run(tune=2)
    tenants.until(lambda: unknown in str(tenants.stack.events("GangScheduled", "red")))
    before = nodes()
    result = gpuslice("drain", before[0])
    assert (result.code, result.said.count("with its gang")) == (0, 1), result.said
    tenants.until(lambda: sorted(before + nodes()) == ["v1", "v2", "w1", "w2"])
    assert (tenants.evicted("tune"), tenants.failures("red/tune")) == ({"Moved": 2}, 0)

    node, name = pods()[0]["spec"]["nodeName"], pods()[0]["metadata"]["name"]
    assert "room for all of its gang" in gpuslice("drain", node, "--dry-run").said
    result = gpuslice("drain", node, "--wait", "--timeout=1")
    assert (result.code, f"red/{name} is still there: it has not" in result.said) == (1, True)
    done = f"{NAMESPACES}/red/pods/{name}/status", {"status": {"phase": "Succeeded"}}
    Timer(1, tenants.admin.patch, done).start()
    assert f"red/{name} finished node {node} is drained" in gpuslice("drain", node, "--wait").said
    assert tenants.evicted("tune") == {"Moved": 2}


def a_mark_overrules_a_namespaces_consent(tenants, gpuslice):
    tenants.scene(c=1, d=1), tenants.label("red", names.MOVABLE, "true")
    tenants.add("red/fixed", 2, gpu=30, annotations=SPREAD | {DO_NOT_DISRUPT: "true"})
    tenants.run(fixed=2), tenants.add("blue/whole")
    assert "each of which is marked as not to be disrupted" in tenants.explain("whole")
    assert "No pod may be moved" in gpuslice("defrag").said
    assert "marked as not to be disrupted" in gpuslice("drain", "c").said
    metadata = tenants.pods("fixed")[0]["metadata"]
    unmarked = {"metadata": {"annotations": {DO_NOT_DISRUPT: None}}}
    tenants.admin.patch(f"{NAMESPACES}/red/pods/{metadata['name']}", unmarked)
    assert f"Move red/{metadata['name']}" in gpuslice("defrag").said


def a_new_leader_counts_the_wait_so_far(tenants, extender):
    tenants.scene(e=2)
    tenants.add("blue/small"), tenants.run(small=1), tenants.add("blue/big", gpu=200)
    path = f"{NAMESPACES}/blue/pods/{tenants.waiting('big')['name']}"
    extender.kill()
    (condition,) = tenants.admin.get(path)["status"]["conditions"]
    long_ago = condition | {"lastTransitionTime": "2020-01-01T00:00:00Z"}
    tenants.admin.patch(f"{path}/status", {"status": {"conditions": [long_ago]}})
    tenants.stack.start_extender()
    tenants.until(lambda: tenants.stack.events("Reserved", "blue"))


def an_overdue_victim_is_named(tenants, gpuslice, monkeypatch):
    tenants.scene(f=1)
    tenants.add("red/hung"), tenants.run(hung=1)
    tenants.stuck = {name := tenants.pods("hung")[0]["metadata"]["name"]}
    tenants.add("blue/next", spec=tenants.urgent), tenants.run(hung=0)
    assert "once terminating pods have gone" in tenants.explain("next")
    monkeypatch.setattr(snapshot, "time", SimpleNamespace(time=lambda: time.time() + 300))
    assert f"red/{name}, which is terminating, and overdue" in tenants.explain("next")
    assert "It is terminating, and overdue" in gpuslice("explain", f"red/{name}").said
