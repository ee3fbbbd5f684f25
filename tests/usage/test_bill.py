"""Bills by team and department, from a real Prometheus. They add up to the cards' prices."""

import csv
import io
import json
from random import Random

import pytest
import yaml
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.inventory import Mode, Part
from gpuslice.reports.usage.bill import rounded_to_add_up, with_discounts
from gpuslice.reports.usage.period import timestamp
from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from tests.support.metered import MeteredNode, bound_pod
from tests.support.prometheus import prometheus_with, scraped
from tests.usage.story import START, at
from tests.usage.test_rightsizing import tenure

# Its Prometheus gives every series a label of its own that is called team.
TARGET = {"job": "chart", "team": "platform"}
# As 0.2.0's agent exported a slice.
OLD_TALLY = (
    'container="main",namespace="web",node="old",pod="p",run="1772323200.000",slice="ab",uuid="G"'
)
OLD_FACTS = (
    'bytes="42949672960",card_bytes="85899345920",core="0",gpus="0.5",model="H100",pod_uid="u",'
    'role="app",start="1772323200.000",workload="Pod/p",team="platform"'
)


def charged(team, department):
    return {names.TEAM: team, names.DEPARTMENT: department}


def slice_pod(key, core, gibibytes, team, department, **more):
    annotations = charged(team, department)
    more = {"start": START, "labels": {"team": "somebody-else"}} | more
    return bound_pod(key, "a", core, gibibytes, annotations=annotations, **more)


def partitioned_node():
    """Card 0 is three replicas and card 1 is seven MIG instances. One pod has them all."""
    node = MeteredNode("b", "A100")
    first, second = node.inventory.gpus
    parts = [Part(resource=names.NVIDIA_GPU, card=first.uuid, device=first.uuid, replicas=3)]
    parts += (
        Part(
            resource="nvidia.com/mig-1g.10gb",
            card=second.uuid,
            device=f"MIG-{n}",
            profile="1g.10gb",
        )
        for n in range(7)
    )
    gpus = replace(first, mode=Mode.TIME_SLICING), replace(second, mode=Mode.MIG)
    node.inventory = replace(node.inventory, gpus=gpus, parts=tuple(parts))
    held = {
        "setup": (names.NVIDIA_GPU, [f"{first.uuid}::0"]),
        "replicas": (names.NVIDIA_GPU, [f"{first.uuid}::{n}" for n in range(2)]),
        "instances": (parts[1].resource, [it.device for it in parts[1:]]),
    }
    node.checkpoint = [
        CheckpointEntry("cut", name, frozenset(ids), {}, resource)
        for name, (resource, ids) in held.items()
    ]
    metadata = {"namespace": "lab", "name": "cut", "uid": "cut"}
    spec = {
        "initContainers": [{"name": "setup"}],
        "containers": [{"name": "replicas"}, {"name": "instances"}],
    }
    return node, {"metadata": metadata | {"annotations": charged("lab", "lab")}, "spec": spec}


def lines():
    """Two hours. Two slices of opposite shapes share a card for the first."""
    a, (b, cut) = MeteredNode("a"), partitioned_node()
    compute = slice_pod("ml/compute", 90, 8, "vision", "research")
    memory = slice_pod("nlp/memory", 10, 72, "speech", "research")
    stray = slice_pod("ml/stray", 25, 8, "", "", card=1)
    for minute in range(0, 121, 2):
        a.read(at(minute), (compute, 0, 1), (stray, 0, 1), *[(memory, 0, 1)] * (minute <= 60))
        b.read(at(minute), (cut, 0, 0))
        for node in (a, b):
            yield from scraped(node.collector.collect(), at(minute), TARGET)
        yield f'gpuslice_agent_metering{{node="old"}} 1 {at(minute)}\n'
        yield f"gpuslice_slice_info{{{OLD_TALLY},{OLD_FACTS}}} 1 {at(minute)}\n"
        yield f"gpuslice_slice_held_seconds_total{{{OLD_TALLY}}} {60 * minute} {at(minute)}\n"


@pytest.fixture(scope="session")
def billing_prometheus(tmp_path_factory):
    with prometheus_with(lines(), tmp_path_factory.mktemp("bills")) as url:
        yield url


@pytest.fixture
def usage(gpuslice, billing_prometheus):
    def run(*flags, until=120):
        period = f"--since={timestamp(at(0))}", f"--until={timestamp(at(until))}"
        result = gpuslice("usage", f"--prometheus={billing_prometheus}", *period, *flags)
        assert result.code == 0, result.err
        return result

    return run


def costs(usage, *flags, **period):
    report = json.loads(usage("--price=3", "-o", "json", *flags, **period).out)
    found = {row["name"]: row["cost"] for row in report["rows"]}
    assert sum(found.values()) == pytest.approx(report["total"]["cost"])
    return found


def test_a_bill_is_by_the_quota_that_was_charged(usage):
    others = {"lab": 10, "ml (no team)": 1.5, "web (not recorded)": 3}
    assert costs(usage, "--by=team") == {"vision": 4.2, "speech": 1.5} | others
    assert costs(usage, "--by=department") == {"research": 5.7} | others
    assert "no team was recorded for 1 pod" in usage("--by=team").said
    assert "recorded" not in usage().said


def test_a_full_card_comes_to_its_price_whoever_is_asked_about(usage):
    assert costs(usage, "--by=department", until=60)["research"] == 3
    assert costs(usage, "-n", "nlp") == {"nlp": 1.5}


def test_replicas_and_instances_are_billed_as_their_part_of_a_card(usage):
    report = json.loads(usage("-n", "lab", "-o", "json").out)
    total = report["total"]
    assert total["billedGpuHours"] == total["unmeasuredGpuHours"] == round(2 * (2 / 3 + 1), 4)
    assert (total["idleGpuHours"], report["suggestions"]) == (0, [])


def test_every_form_names_the_period(usage, tmp_path):
    (prices := tmp_path / "prices.csv").write_text("model,price\nH100,$3.00\n*,$1.50\n")
    flags, period = ("--by=team", f"--prices={prices}"), (timestamp(at(0)), timestamp(at(120)))
    assert "from {} to {}".format(*period) in usage(*flags).said
    for form in ("json", "yaml"):
        report = yaml.safe_load(usage(*flags, "-o", form).out)
        assert (report["since"], report["until"], report["total"]["cost"]) == (*period, 15.2)
    rows = list(csv.DictReader(io.StringIO(usage(*flags, "-o", "csv").out)))
    assert {(row["since"], row["until"]) for row in rows} == {period}
    assert sum(float(row["cost"]) for row in rows) == pytest.approx(15.2)


def test_a_card_is_billed_for_what_it_holds_up_to_one_gpu():
    random = Random(1)
    for _ in range(50):
        shapes = [((random.randint(0, 100), 8), 600 * random.randint(12, 30)) for _ in range(5)]
        some = [tenure("p", grant, (0, 0), end=end) for grant, end in shapes]
        held = (
            sum(it.info.gpus for it in some if it.start <= now < it.end)
            for now in range(0, 18_000, 600)
        )
        billed = sum(it.billed_gpus * it.seconds for it in with_discounts(some))
        assert billed == pytest.approx(sum(600 * min(1, it) for it in held))


def test_rounded_rows_add_up_to_their_total():
    assert rounded_to_add_up([1 / 3] * 3, 2) == [0.34, 0.33, 0.33]
    assert rounded_to_add_up([0.006, 0.007, 0.008, 0.29], 2) == [0, 0.01, 0.01, 0.29]
