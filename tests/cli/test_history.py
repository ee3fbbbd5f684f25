"""`gpuslice history`, and what `explain` and `drain` have to do with it."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from gpuslice.domain.reasons import Reason
from gpuslice.kube.api import connect
from gpuslice.kube.evictions import Cause, Evictor
from tests.evictions.scene import BUDGETS, RECLAIM, allow, marks, recorded, running
from tests.support import kinds
from tests.support.access import account_may
from tests.support.cluster import NAMESPACES, PODS
from tests.support.wait import eventually

RBAC = "/apis/rbac.authorization.k8s.io/v1"
HISTORY = f"{NAMESPACES}/default/configmaps/gpuslice-history"


@pytest.fixture
def evicted(cluster):
    """Two pods went for red/a-0, and that one then went for another."""
    cluster.add_namespace("red")
    urgent = Cause(reason=Reason.PREEMPTED, team="red", for_pod="red/urgent", for_team="red")

    async def evict():
        async with connect(cluster.plane.kubeconfig) as api:
            for namespace, name, cause in (
                ("default", "one", RECLAIM),
                ("default", "two", RECLAIM),
                ("red", "a-0", urgent),
            ):
                await Evictor(api, None).evict([(running(cluster.admin, name, namespace), cause)])

    asyncio.run(evict())
    cluster.reap()
    return cluster


@pytest.fixture
def user(cluster):
    """Makes the flag for one who has these rules, in the namespace default or everywhere."""
    made = []

    def make(*rules, everywhere=False):
        admin, name = cluster.admin, "history-user"
        scope, kind = ("", "ClusterRole") if everywhere else ("/namespaces/default", "Role")
        account = {"kind": "ServiceAccount", "name": name, "namespace": "default"}
        binding = {"roleRef": {"kind": kind, "name": name}, "subjects": [account]}
        for path, body in (
            (f"{NAMESPACES}/default/serviceaccounts", {}),
            (f"{RBAC}{scope}/{kind.lower()}s", {"rules": rules}),
            (f"{RBAC}{scope}/{kind.lower()}bindings", binding),
        ):
            admin.create(path, {"metadata": {"name": name}} | body)
            made.append(f"{path}/{name}")
        eventually(
            lambda: account_may(admin, f"default:{name}", "get", "pods", namespace="default")
        )
        token = admin.create(f"{made[0]}/token", {"spec": {}})["status"]["token"]
        return f"--kubeconfig={cluster.plane.kubeconfig_for(token)}"

    yield make
    for path in made:
        cluster.admin.delete(path)


def rule(verbs, *resources, group=""):
    return {"apiGroups": [group], "resources": resources, "verbs": verbs.split()}


def test_it_lists_by_namespace_by_victim_and_by_whom_it_was_for(evicted, gpuslice):
    def victims(line):
        return [it["name"] for it in json.loads(gpuslice("history", *line.split(), "-ojson").out)]

    assert victims("") == ["one", "two"]
    assert victims("-n red") == victims("red/urgent") == victims("red/a-0 -n red") == ["a-0"]
    assert victims("two") == victims("two -A") == ["two"]
    for line in ("-A", "red/a-0", "a-0 -n red", "a-0 -A"):
        assert victims(line) == ["one", "two", "a-0"]
    assert victims("a-0") == []
    (told,) = yaml.safe_load(gpuslice("history", "one", "-oyaml").out)
    assert told.items() >= {"node": "n", "team": "blue", "forPod": "red/a-0"}.items()
    assert f"{told['time']} default/one n Reclaimed {told['message']}" in gpuslice("history").said
    empty = gpuslice("history", "-n", "kube-public")
    assert (empty.code, empty.out) == (0, "")
    assert "No eviction in namespace kube-public is on record for the last 30 days" in empty.err
    for line in ("a/b/c", "/a", "a/", "-n ../x"):
        assert gpuslice("history", *line.split()).code == 1

    (explained,) = json.loads(gpuslice("explain", "one", "-ojson").out)
    assert (explained["verdict"], told["message"] in explained["summary"]) == ("evicted", True)
    assert "for pod red/urgent of team red" in gpuslice("explain", "red/a-0").said
    assert "has no pod urgent" in gpuslice("explain", "red/urgent").err


def test_the_right_to_read_is_per_namespace(evicted, gpuslice, user):
    viewer = user(rule("get", "pods", "configmaps"))
    seen = gpuslice("history", viewer).said
    assert "default/one" in seen and "for a pod in namespace red of team red" in seen
    assert "a-0" not in seen + str(evicted.admin.get(HISTORY))
    own = gpuslice("history", "one", viewer)
    assert "default/one" in own.out and "Only namespace default was searched" in own.err
    assert "Reclaimed" in gpuslice("explain", "one", viewer).said
    for line, where in (("-n red", "namespace red"), ("red/a-0", "namespace red"), ("-A", "every")):
        result = gpuslice("history", *line.split(), viewer)
        assert (result.code, f"may not read the history of {where}" in result.err) == (1, True)


def test_expired_records_are_hidden_and_tampered_ones_stay_text(evicted, gpuslice):
    record = json.loads(next(iter(evicted.admin.get(HISTORY)["data"].values())))
    data = {
        "old": json.dumps(record | {"time": "2020-01-01T00:00:00Z", "detail": "long ago"}),
        "loud": json.dumps(record | {"detail": "\x1b[2J[red]\n"}),
        "junk": json.dumps(record | {"reason": "\x1b[2J"}),
    }
    evicted.admin.patch(HISTORY, {"data": data})
    result = gpuslice("history")
    assert (result.code, len(result.out.splitlines())) == (0, 4)
    assert r"\x1b[2J[red]\n" in result.out and "\x1b" not in result.out + result.err
    assert "Skipped record junk of namespace default" in result.err


@pytest.mark.parametrize("may_write", [True, False])
def test_a_forced_drain_waits_for_a_budget_and_needs_no_history(cluster, gpuslice, user, may_write):
    admin = cluster.admin
    kinds.install(admin, kinds.ELASTIC, "ElasticQuota")
    kinds.set_quota(admin, "default", 0, 100)
    cluster.add_gpu_node("n", 80)
    cluster.place("bare", "n", 0)
    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    admin.patch(f"{PODS}/bare/status", {"status": ready})
    rights = (
        rule("get list", "*", group="*"),
        rule("patch create", "nodes", "pods", "pods/eviction", "events"),
    )
    flags = [] if may_write else [user(*rights, everywhere=True)]
    allow(admin, 0)
    result = gpuslice("drain", "n", "--force", "--timeout=2", *flags)
    assert (result.code, "disruption budget" in result.said) == (1, True), result
    assert (marks(admin, "bare"), recorded(admin)) == (set(), [])

    admin.delete(BUDGETS)
    with ThreadPoolExecutor(1) as thread:
        reaped = thread.submit(eventually, cluster.reap, 60)
        result = gpuslice("drain", "n", "--force", "-ojson", *flags)
    assert (result.code, reaped.result()) == (0, ["bare"]), result
    assert json.loads(result.out)["pods"]
    assert cluster.events("Drained") == ["evicted by gpuslice drain --force"]
    told = [(it["reason"], it["team"]) for it in json.loads(gpuslice("history", "-ojson").out)]
    assert told == [("Drained", "default")] * may_write
    assert ("missing from gpuslice history" in result.err) != may_write
