"""ElasticQuotas under a real kube-scheduler."""

import json
import time

import httpx
import pytest

from gpuslice.domain import names
from tests.extender.test_gangs import add_nodes, runs
from tests.support import kinds
from tests.support.cluster import PODS
from tests.support.kinds import ELASTIC, KAI_QUEUES, NOS, TREE, path_of, set_in_tree, set_quota
from tests.support.wait import eventually


@pytest.fixture
def teams(stack):
    add_nodes(stack, "a", "b", cards=2)
    for team in ("red", "blue"):
        stack.add_namespace(team)
    return stack


def used(stack, team, api_version=ELASTIC, kind="ElasticQuota"):
    return stack.admin.get(f"{path_of(api_version, kind, team)}/gpus")["status"]["used"]


def fill(stack, team, indices, **details):
    for index in indices:
        stack.submit_to(team, f"{team}-{index}", **(details or {"gpu": 100}))


def test_a_team_borrows_up_to_its_max_and_gives_back_the_newest_within_its_budget(teams):
    teams.start_scheduling()
    kinds.install(teams.admin, ELASTIC, "ElasticQuota")
    set_quota(teams.admin, "red", 300, 300)
    set_quota(teams.admin, "blue", 200, 400)
    eventually(lambda: used(teams, "blue") == {names.GPU: "0"})
    for index in range(4):
        fill(teams, "blue", [index], gpu=100, labels={"index": str(index)})
        runs(teams, blue=index + 1)
    budgets = "/apis/policy/v1/namespaces/blue/poddisruptionbudgets"
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"index": "3"}}}
    teams.admin.create(budgets, {"metadata": {"name": "newest"}, "spec": spec})

    # The nodes' totals are short, so kube-scheduler never asks us about these.
    fill(teams, "red", range(3))
    runs(teams, red=2, blue=2)
    time.sleep(2)
    left = teams.admin.list("/api/v1/namespaces/blue/pods")
    assert [
        pod["metadata"]["name"] for pod in left if "deletionTimestamp" not in pod["metadata"]
    ] == ["blue-0", "blue-3"]
    assert len(teams.events("Reclaimed", "blue")) == 2
    eventually(lambda: used(teams, "red") == used(teams, "blue") == {names.GPU: "200"})
    metrics = httpx.get(f"http://127.0.0.1:{teams.extender_port}/metrics", trust_env=False).text
    assert f'gpuslice_team_max{{resource="{names.GPU}",team="red"}} 300.0' in metrics
    assert "gpuslice_extender_reclaimed_pods_total 2.0" in metrics


def test_a_malformed_quota_gets_an_event_and_the_last_good_one_outlasts_a_restart(teams):
    kinds.install(teams.admin, ELASTIC, "ElasticQuota")
    path = f"{path_of(ELASTIC, 'ElasticQuota', 'red')}/gpus"
    set_quota(teams.admin, "red", 0, 100)
    extender = teams.start_scheduling()
    eventually(lambda: teams.admin.get(path)["metadata"]["annotations"][names.LAST_GOOD])
    set_quota(teams.admin, "red", 0, "lots")
    (event,) = eventually(lambda: teams.events("InvalidQuota", "red"))
    assert "'lots' is not a quantity" in event and "last good" in event
    extender.kill()
    teams.start_extender()
    fill(teams, "red", range(2))
    runs(teams, red=1)
    assert (
        "team red is at its max (cards: 1)"
        in eventually(lambda: teams.events("FailedScheduling", "red"))[-1]
    )
    teams.admin.delete(path)
    runs(teams, red=2)


def test_noss_quotas_count_memory_and_can_span_namespaces(teams):
    memory = "nos.nebuly.com/gpu-memory"
    for kind, team, spec in (
        ("CompositeElasticQuota", "default", {"namespaces": ["red", "blue"]}),
        ("ElasticQuota", "red", {}),
    ):
        kinds.install(teams.admin, NOS, kind)
        kinds.apply(teams.admin, NOS, kind, "gpus", spec | {"max": {memory: 100}}, team)
    teams.start_scheduling()
    fill(teams, "red", [0], gpu=50)
    runs(teams, red=1)
    fill(teams, "blue", [0], gpu=100)
    fill(teams, "blue", [1], gpu=75)
    runs(teams, red=1, blue=1)
    eventually(lambda: used(teams, "default", NOS, "CompositeElasticQuota") == {memory: "100"})
    assert "already under" in eventually(lambda: teams.events("InvalidQuota", "red"))[0]


def test_a_tree_limits_and_reclaims_and_its_past_use_outlasts_a_restart(teams):
    def submit(team, index, cards=1, label=names.TEAM_LABELS[0]):
        teams.submit(f"{team}-{index}", gpu=100 * cards, labels={label: team})

    def used_by(name):
        return admin.get(f"{path_of(TREE, 'ElasticQuota')}/{name}")["status"]["used"]

    def past_use():
        stored = admin.get("/api/v1/namespaces/kube-system/configmaps/gpuslice-past-use")
        return json.loads(stored["data"]["record"])

    admin, flag = teams.admin, "--fair-share-half-life=1m"
    kinds.install(admin, TREE, "ElasticQuota")
    kinds.install(admin, KAI_QUEUES, "Queue")
    set_in_tree(admin, "lab", 2, 4, is_parent=True)
    set_in_tree(admin, "one", 0, 3, "lab")
    set_in_tree(admin, "two", 2, 4, "lab")
    spec = {"parentQueue": "gone", "priority": 5, "resources": {"gpu": {"limit": -1}}}
    kinds.apply(admin, KAI_QUEUES, "Queue", "kai", spec)
    extender = teams.start_scheduling(flag)
    for index in range(4):
        submit("one", index)
    submit("kai", 0, label="kai.scheduler/queue")
    runs(teams, one=3)
    eventually(lambda: used_by("lab") == used_by("one") == {names.NVIDIA_GPU: "3"})
    assert "its parent 'gone' does not exist" in eventually(lambda: teams.events("InvalidQuota"))[0]
    assert "spec.priority" in eventually(lambda: teams.events("FieldsIgnored"))[0]
    submit("two", 0, cards=2)
    runs(teams, one=2, two=1)
    assert len(eventually(lambda: teams.events("Reclaimed"))) == 1

    before = eventually(lambda: (it := past_use())["borrowed"]["one"] > 1 and it)
    extender.kill()
    # With nothing borrowed any more, only the record can tell the next extender of it.
    for pod in admin.list(PODS):
        if pod["metadata"]["name"].startswith("one"):
            admin.discard(f"{PODS}/{pod['metadata']['name']}")
    restarted = time.time()
    teams.start_extender(flag)
    kinds.apply(admin, KAI_QUEUES, "Queue", "kai", spec | {"parentQueue": "lab"})
    runs(teams, two=1, kai=1)
    after = eventually(lambda: (it := past_use())["at"] > restarted and it)
    faded = before["borrowed"]["one"] * 0.5 ** ((after["at"] - before["at"]) / 60)
    assert after["borrowed"]["one"] > 0.9 * faded
