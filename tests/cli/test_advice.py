"""What `explain` advises is so. These need no cluster."""

import random
import re

import pytest

from gpuslice.domain import names
from gpuslice.domain.quantity import parse_quantity
from gpuslice.reports.explain.change import Change
from gpuslice.reports.explain.subjects import explain_named, explain_unbound
from tests.stack import cards, container, limits
from tests.support.explaining import Stored, dry_run_of, explained, owned, refused
from tests.support.fleet import Fleet
from tests.support.kinds import gang
from tests.support.quotas import koordinators

ZONE = "topology.kubernetes.io/zone"
USER_CAP = {names.USER_LABEL: "who", names.USER_MAX: f"{names.GPU}=25"}


@pytest.fixture
def fleet():
    """A card with 10Gi of 16Gi free."""
    fleet = Fleet()
    fleet.add_node("a", cards("a", 16))
    fleet.place("blue/web", "a", 0, 0, 6)
    return fleet


def team(most, **more):
    return koordinators("red", 0, most, namespace="red", **more)


def in_red(name, **spec):
    return {"metadata": {"name": name, "namespace": "red"}, "spec": spec}


def advised(told):
    """The limits to write."""
    sizes = [it for it in told.advice if it.startswith("This would fit now")]
    return dict(re.findall(r"(\S+/\S+): (\w+)", sizes[0])) if sizes else None


async def test_a_size_is_advised_that_the_teams_max_allows(fleet):
    fleet.quotas.append(team("500m"))
    fleet.submit("red/x", 0, 12)
    told = await explained(fleet, "red/x")
    assert told.summary == "waits: team red has 0.5 left of its max (cards: 0.5), and it needs more"
    assert "larger than the max of team red (cards: 0.5), so waiting does not help" in str(told)
    assert "other pods end" not in str(told)
    assert advised(told) == {names.GPU_MEMORY: "8Gi"}


async def test_a_team_is_told_what_is_left_of_its_max(fleet):
    fleet.quotas.append(team("300m"))
    fleet.place("red/runs", "a", 0, 20, 1)
    fleet.submit("red/x", 25, 1)
    told = await explained(fleet, "red/x")
    assert "team red has 0.1 left of its max (cards: 0.3)" in told.summary
    assert "It starts when the team's other pods end, or its quota is raised." in told.advice
    assert advised(told) == {names.GPU_CORE: "10", names.GPU_MEMORY: "1Gi"}
    fleet.place("red/more", "a", 0, 10, 1)
    told = await explained(fleet, "red/x")
    assert (told.summary, advised(told)) == ("waits: team red is at its max (cards: 0.3)", None)


async def test_the_namespaces_limits_bound_the_advice(fleet):
    fleet.submit("red/x", 0, 12)

    async def advice(**objects):
        return await explained(fleet, "red/x", Stored(**objects))

    def ranges(kind, **rule):
        return [in_red("range", limits=[{"type": kind, **rule}])]

    told = await advice(resourcequotas=[in_red("q", hard={f"requests.{names.GPU_MEMORY}": "9Gi"})])
    assert advised(told) == {names.GPU_MEMORY: "9Gi"}
    assert "Delete the pod that waits first, as it counts against a ResourceQuota." in told.advice
    for kind in ("Container", "Pod"):
        told = await advice(limitranges=ranges(kind, max=limits(memory="7Gi")))
        assert advised(told) == {names.GPU_MEMORY: "7Gi"}
        assert advised(await advice(limitranges=ranges(kind, min=limits(memory="11Gi")))) is None
    assert "ignores resourcequotas, which you may not list" in str(await advice(resourcequotas=403))


async def test_advice_names_all_that_has_to_change(fleet):
    fleet.place("blue/busy", "a", 0, 100, 1)
    fleet.submit("red/x", 50, 4)
    assert advised(await explained(fleet, "red/x")) == limits(memory="4Gi", core=0)
    fleet.add_node("b", cards("b", 16, 16))
    fleet.submit("red/y")["spec"]["containers"] = [container(shared=4, core=400, ratio=400)]
    assert advised(await explained(fleet, "red/y")) == limits(shared=2, core=200, ratio=200)


def random_fleet(chance):
    fleet = Fleet()
    for node in "abc"[: chance.randint(1, 3)]:
        size = chance.choice([16, 40])
        fleet.add_node(node, cards(node, size, size, model=f"M{size}"))
        for minor, number in ((0, 0), (0, 1), (1, 2), (1, 3)):
            if chance.random() < 0.75:
                key = f"{chance.choice(['red', 'blue', 'blue'])}/{node}{number}"
                fleet.place(
                    key, node, minor, chance.choice([0, 20, 50]), chance.randint(1, size // 2)
                )
        match chance.randrange(10):
            case 0:
                fleet.nodes[-1]["spec"] = {"unschedulable": True}
            case 1:
                fleet.nodes[-1]["status"]["allocatable"][names.GPU_SHARED] = "0"
    if chance.random() < 0.6:
        cap = USER_CAP if chance.random() < 0.3 else None
        fleet.quotas.append(team(f"{chance.randrange(200, 2_500, 50)}m", annotations=cap))
    return fleet


def random_request(chance):
    count, core = chance.choice([1, 1, 1, 2]), chance.choice([0, 30, 100])
    memory = chance.choice(
        [{"ratio": count * chance.choice([60, 100])}, {"memory": f"{count * 15}Gi"}]
    )
    return limits(shared=count, **memory, **({"core": count * core} if core else {}))


def total(pods, resource):
    own = (it for it in pods if it["metadata"]["namespace"] == "red")
    amounts = (it["spec"]["containers"][0]["resources"]["limits"].get(resource, 0) for it in own)
    return sum(map(parse_quantity, amounts))


async def test_every_size_that_is_advised_starts_and_no_larger_one_would():
    sizes = 0
    for seed in range(80):
        fleet = random_fleet(chance := random.Random(seed))
        pod = fleet.submit("red/x")
        asked = pod["spec"]["containers"][0]["resources"]["limits"] = random_request(chance)
        resource = names.GPU_MEMORY if names.GPU_MEMORY in asked else names.GPU_MEMORY_RATIO
        unit = 1 << 30 if resource == names.GPU_MEMORY else 4
        hard, least, most = (unit * chance.randint(*it) for it in ((5, 90), (0, 6), (7, 60)))
        api = Stored(
            resourcequotas=[in_red("q", hard={f"requests.{resource}": hard})],
            limitranges=[
                in_red(
                    "r",
                    limits=[
                        {"type": "Container", "min": {resource: least}, "max": {resource: most}}
                    ],
                )
            ],
        )
        if (size := advised(await explained(fleet, "red/x", api))) is None:
            continue
        sizes += 1

        async def starts(fleet=fleet, pod=pod, resource=resource, bounds=(hard, least, most)):
            """As a new pod, by the API server's limits and then by the scheduler."""
            hard, least, most = bounds
            admitted = (
                least <= total([pod], resource) <= most and total(fleet.pods, resource) <= hard
            )
            told = await explained(fleet, "red/x")
            return admitted and told.verdict == "fits" and not told.evicts

        wanted = parse_quantity(asked[resource]) / int(asked[names.GPU_SHARED])
        asked |= size
        assert await starts(), (seed, size)
        amount, count = parse_quantity(asked[resource]), int(asked[names.GPU_SHARED])
        if amount < wanted * count:
            step = count * (1 << 20 if resource == names.GPU_MEMORY else 1)
            asked[resource] = str(amount + step)
            assert not await starts(), (seed, size)
    assert sizes > 25


async def test_an_explanation_does_not_depend_on_those_before_it():
    for seed in range(12):
        fleet = random_fleet(chance := random.Random(seed))
        keys = [f"{chance.choice(['red', 'blue'])}/w{it}" for it in range(5)]
        for key in keys:
            pod = fleet.submit(key)
            pod["spec"]["containers"][0]["resources"]["limits"] = random_request(chance)
            pod["spec"]["priority"] = chance.choice([0, 5])
        shared = await dry_run_of(fleet)
        for key in keys:
            with shared.what_if():
                told = await explain_unbound(Stored(), shared, shared.pods[key])
            alone = await explained(fleet, key)
            assert (told.verdict, told.advice) == (alone.verdict, alone.advice), (seed, key)
            assert len(told.evicts) == len(alone.evicts), (seed, key)


def near(app, kind="podAffinity"):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": ZONE}
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


CLAIM = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}


@pytest.mark.parametrize(
    ("spec", "last_said", "cause"),
    [
        (CLAIM, "", "waits for its volume claim data, which does not exist"),
        (near("db"), "", "waits for a pod that its required pod affinity names"),
        ({"schedulingGates": [{"name": "a.io/b"}]}, "", "waits for its scheduling gate a.io/b"),
        (
            {},
            "0/1 nodes are available: 1 node(s) exceed max volume count. preemption: 0/1 nodes.",
            "waits, as the scheduler last said: 1 node(s) exceed max volume count",
        ),
    ],
)
async def test_a_cause_that_no_room_mends_comes_first(fleet, spec, last_said, cause):
    for key, size, rest in (
        ("red/x", 2, "otherwise it would go to a"),
        ("red/y", 12, "it also fits on no node"),
    ):
        refused(fleet.submit(key, 0, size), last_said)["spec"] |= spec
        told = await explained(fleet, key)
        assert (told.verdict, told.summary) == ("does-not-fit", f"{cause}; {rest}")
        assert (told.placements, advised(told)) == ([], None)
        assert "should be bound" not in str(told)


@pytest.mark.parametrize("annotations", [{}, gang("g", 2)])
async def test_a_workload_names_the_pod_that_is_held_up(fleet, annotations):
    for index in range(2):
        pod = owned(fleet.submit(f"red/db-{index}", 0, 2), "StatefulSet", "db")
        pod["metadata"]["annotations"] |= annotations
        pod["spec"]["schedulingGates"] = [{"name": "a.io/b"}]
    template = {"metadata": {"annotations": annotations}, "spec": pod["spec"]}
    workload = in_red("db", replicas=2, template=template)
    workload |= {"apiVersion": "apps/v1", "kind": "StatefulSet"}
    api = Stored(nodes=fleet.nodes, devices=fleet.devices, pods=fleet.pods, statefulsets=[workload])
    (told,) = (await explain_named(api, "sts/db", "red", Change())).explanations
    assert (told.verdict, told.summary) == (
        "does-not-fit",
        "has the pod red/db-0, which waits for its scheduling gate a.io/b; otherwise it has room "
        "for all 2 pods, on a",
    )


@pytest.mark.parametrize("tie", ["volume", "affinity", "anti-affinity", "spread"])
async def test_no_node_is_promised_or_advised_that_a_volume_or_another_pod_rules_out(fleet, tie):
    fleet.add_node("b", cards("b", 16))
    for node in fleet.nodes:
        node["metadata"]["labels"] = {ZONE: node["metadata"]["name"]}
    fleet.add_node("b2", cards("b2", 16))
    fleet.nodes[-1]["metadata"]["labels"] = {ZONE: "b"}
    for node, app in (("a", "db"), ("b", "x")):
        fleet.place(f"red/{app}-0", node, 0, 0, 1)
        fleet.pods[-1]["metadata"]["labels"] = {"app": app}
    in_a = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["a"]}]}
    volume = {"nodeAffinity": {"required": {"nodeSelectorTerms": [in_a]}}}
    api = Stored(
        persistentvolumeclaims=[in_red("data", volumeName="pv")],
        persistentvolumes=[{"metadata": {"name": "pv"}, "spec": volume}],
    )
    spread = {"whenUnsatisfiable": "DoNotSchedule", "topologyKey": ZONE}
    spread["labelSelector"] = {"matchLabels": {"app": "x"}}
    spec = {
        "volume": CLAIM,
        "affinity": near("db"),
        "anti-affinity": near("x", "podAntiAffinity"),
        "spread": {"topologySpreadConstraints": [spread]},
    }[tie]
    for key, size in (("red/small", 9), ("red/large", 12)):
        pod = fleet.submit(key, 0, size)
        pod["spec"] |= spec
        pod["metadata"]["labels"] = {"app": "x"}
    assert (await explained(fleet, "red/small", api)).summary == "would go to a"
    told = await explained(fleet, "red/large", api)
    assert (told.verdict, advised(told)) == ("does-not-fit", {names.GPU_MEMORY: "9Gi"})
    assert any(tie in it.reason and "b2" in it.nodes for it in told.obstacles)
