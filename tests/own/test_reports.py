"""What the reporter publishes: nothing of other namespaces, true offers, and not too much."""

import base64
import json
import random
import time
import zlib
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from gpuslice.domain import names
from gpuslice.domain.errors import UserError
from gpuslice.domain.quantity import GI, MI
from gpuslice.reports.explain.dry_run import DryRun
from gpuslice.reports.explain.explanation import Verdict
from gpuslice.reports.explain.subjects import explain_unbound
from gpuslice.reports.own import desk as desk_module
from gpuslice.reports.own import explaining, reporter, stored
from gpuslice.reports.own.ceilings import read_ceilings
from gpuslice.reports.own.desk import Desk
from gpuslice.reports.own.reading import STALE_SECONDS, age_of, age_sentence
from gpuslice.reports.own.stored import MAX_STORED_BYTES, ReportObject, decode, encode
from gpuslice.reports.own.survey import Survey
from gpuslice.reports.status.cards import Selection, usage_of
from tests.own.clusters import NAMESPACES, Cluster, random_cluster, secret
from tests.stack import cards

SAMPLE = Path(__file__).with_name("report-v1.json")


async def surveyed(cluster, desk, explained=None, later=0):
    survey = Survey(await DryRun.read(cluster), await read_ceilings(cluster))
    survey.at += later
    desk.take(survey)
    for namespace, kind in desk.to_explain(survey)[:explained]:
        await desk.explain(cluster, survey, namespace, kind)
    return survey


async def reports_of(cluster):
    desk = Desk()
    survey = await surveyed(cluster, desk)
    return {it: desk.news(survey, it) for it in desk.to_write(survey)}


def read_back(spec):
    return decode(msgspec.convert({"spec": spec}, ReportObject))


async def test_nothing_published_tells_of_another_namespace_s_pods():
    said = ""
    for seed in range(40):
        cluster = random_cluster(seed)
        survey = Survey(await DryRun.read(cluster))
        for namespace, report in (await reports_of(cluster)).items():
            spec = encode(report)
            text = json.dumps(spec) + zlib.decompress(base64.b64decode(spec["data"])).decode()
            # As the page shows it, with every card.
            whole = survey.sight(namespace).usage(usage_of(survey.dry_run.snapshot, Selection()))
            text += msgspec.json.encode(whole).decode()
            assert secret(namespace) in text and all(it.told for it in report.waiting)
            for pod in (it["metadata"] for it in cluster.lists["pods"]):
                if (other := pod["namespace"]) != namespace:
                    for word in (secret(other), f"{other}/joint", pod["uid"][-12:]):
                        at = text.find(word)
                        assert at < 0, (seed, namespace, text[max(0, at - 200) : at + 100])
            said += text
    # The clusters do give cause to name one.
    for words in (
        "once a pod of another namespace ends",
        '"evicts":["a pod of another namespace"]',
        "a container of a pod of another namespace",
        "keeps new GPU pods off",
        "joined to one of another namespace",
        "It does not evict",
    ):
        assert words in said


async def test_what_is_offered_would_start_and_no_more_would():
    async def starts(seed, namespace, **size):
        cluster = random_cluster(seed)
        uid = cluster.add_pod(namespace, priority=-1, **size)["metadata"]["uid"]
        dry_run = await DryRun.read(cluster)
        told = await explain_unbound(cluster, dry_run, dry_run.pods[uid])
        return told.verdict is Verdict.FITS and not told.evicts and "once" not in told.summary

    offered = 0
    for seed in range(8):
        reports = await reports_of(random_cluster(seed))
        for offer in reports[namespace := NAMESPACES[seed % 3]].starts_now:
            offered += 1
            assert await starts(seed, namespace, memory=offer.memory_bytes, core=offer.core)
            assert not await starts(seed, namespace, memory=offer.memory_bytes + MI)
    assert offered >= 4


async def test_an_offer_keeps_to_the_team_s_max_and_off_tainted_nodes():
    cluster = Cluster()
    cluster.add_node("n", cards("n", 80, 80, 80))
    cluster.add_node("t", cards("t", 16, model="T4"), taints=[{"key": "x", "effect": "NoSchedule"}])
    cluster.add_quota("blue", 0, 50), cluster.add_quota("red", 0, 250)
    cluster.run_pod("blue", "n", 0, 25)
    reports = await reports_of(cluster)
    offers = {name: [*map(msgspec.structs.astuple, it.starts_now)] for name, it in reports.items()}
    assert offers == {"blue": [("A100", 20 * GI, 25, 0)], "red": [("A100", 80 * GI, 100, 2)]}


@pytest.mark.parametrize(
    ("plural", "spec", "offers"),
    [
        ("resourcequotas", {"hard": {f"requests.{names.GPU_CORE}": 130}}, [(80 * GI, 30, 0)]),
        ("resourcequotas", {"hard": {"cpu": 1}}, [(80 * GI, 100, 2)]),
        ("resourcequotas", {"hard": {"pods": 1}}, []),
        ("limitranges", {"max": {names.GPU_MEMORY: "8Gi"}, "min": {"cpu": 1}}, [(8 * GI, 100, 2)]),
        ("limitranges", {"min": {names.GPU_MEMORY: "90Gi"}}, []),
    ],
)
async def test_an_offer_keeps_to_resource_quotas_and_limit_ranges(plural, spec, offers):
    cluster = Cluster()
    cluster.add_node("n", cards("n", 80, 80, 80))
    cluster.run_pod("blue", "n", 0, 100)
    spec = {"limits": [spec | {"type": "Container"}]} if plural == "limitranges" else spec
    used = {f"requests.{names.GPU_CORE}": 100, "pods": 1}
    limit = {"metadata": {"name": "it", "namespace": "blue"}, "spec": spec}
    cluster.lists[plural] = [limit | {"status": {"used": used}}]
    found = (await reports_of(cluster))["blue"].starts_now
    assert [(it.memory_bytes, it.core, it.whole_cards) for it in found] == offers


class Clock:
    """Time passes only in a sleep."""

    def __init__(self, monkeypatch):
        self.now, self.writes = 0.0, []
        monkeypatch.setattr(reporter, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(reporter, "asyncio", SimpleNamespace(sleep=self.sleep))

    async def sleep(self, seconds):
        self.now += seconds

    async def request(self, method, path, body, **_):
        self.writes.append((path.split("/")[-3], body["spec"]))


@pytest.mark.parametrize("namespaces", [1, 1_000])
async def test_5000_waiting_pods_cost_few_explanations_and_writes(namespaces, monkeypatch):
    cluster, desk, clock = Cluster(), Desk(), Clock(monkeypatch)
    cluster.add_node("n", cards("n", 80))
    cluster.run_pod("ns0", "n", 0, 100)
    for number in range(5_000):
        cluster.add_pod(f"ns{number % namespaces}", gpu=50, created=number)
    survey = await surveyed(cluster, desk, explained=10)
    assert len(desk.to_explain(survey)) == namespaces
    assert await reporter.write_until(clock, desk, survey, 4.95) == (namespaces == 1)
    assert len(clock.writes) == min(namespaces, 5 * reporter.WRITES_A_SECOND)
    sizes = [len(spec["data"]) for _, spec in clock.writes]
    assert max(sizes) <= MAX_STORED_BYTES and sum(sizes) <= clock.now * reporter.BYTES_A_SECOND + 1
    first = read_back(clock.writes[0][1])
    (alike,) = first.waiting
    assert alike.told and (first.partial, first.in_line) == (False, 5_000)
    assert list(alike.places.values()) == list(range(1, 5_001, namespaces))
    # The rest are next, and none is written twice.
    await reporter.write_until(clock, desk, survey, clock.now + 1)
    assert len({namespace for namespace, _ in clock.writes}) == len(clock.writes)


async def test_a_report_is_written_for_news_and_else_only_to_renew_it():
    cluster, desk = Cluster(), Desk()
    cluster.add_node("n", cards("n", 80))
    cluster.run_pod("blue", "n", 0, 50), cluster.add_pod("blue", gpu=100)

    async def is_written(later):
        survey = await surveyed(cluster, desk, later=later)
        return any(desk.news(survey, it) for it in desk.to_write(survey))

    assert await is_written(0) and not await is_written(60)
    assert await is_written(now := desk_module.RENEW_SECONDS + 1)
    cluster.add_pod("blue", gpu=90)
    assert await is_written(now + 1)
    cluster.lists["pods"].pop()
    assert not await is_written(now + 2)
    assert await is_written(now + 2 + desk_module.SPACING_SECONDS)


async def test_a_report_that_is_too_large_is_cut_and_says_so(monkeypatch):
    report, chance = (await reports_of(random_cluster(1)))["blue"], random.Random(0)
    one = report.metering.slices[0]
    report.metering.slices = [replace(one, pod=chance.randbytes(20).hex()) for _ in range(2_000)]
    monkeypatch.setattr(stored, "MAX_STORED_BYTES", 20_000)
    spec = encode(report)
    cut = read_back(spec)
    assert len(spec["data"]) <= 20_000 and cut.partial and cut.metering.slices
    assert (cut.waiting, len(report.metering.slices)) == (report.waiting, 2_000)


def test_version_1_stays_readable_and_another_is_named():
    spec = {"version": 1, "data": base64.b64encode(zlib.compress(SAMPLE.read_bytes())).decode()}
    report = read_back(spec)
    assert report.waiting[0].told.explanation.obstacles[0].sentence.startswith("Each of 5 nodes")
    assert report.tally.hours[0].granted == 30
    for change, cause in (({"version": 2}, "has format 2"), ({"data": "junk"}, "cannot be read")):
        with pytest.raises(UserError, match=cause):
            read_back(spec | change)


async def test_the_hours_go_on_after_a_restart():
    cluster, before, after = Cluster(), Desk(), Desk()
    cluster.add_node("n", cards("n", 80))
    cluster.run_pod("blue", "n", 0, 50)
    await surveyed(cluster, before)
    report = before.news(await surveyed(cluster, before, later=100), "blue")
    after.restore("blue", read_back(encode(report)).tally)
    hours = after.news(await surveyed(cluster, after, later=300), "blue").tally.hours
    assert sum(it.granted for it in hours) == pytest.approx(150, abs=20)
    assert sum(it.new_pods for it in hours) == 1


@pytest.mark.parametrize("age", [None, STALE_SECONDS + 60])
async def test_with_no_reporter_explain_says_so_and_quotes_the_scheduler(age, monkeypatch):
    cluster, desk = Cluster(), Desk()
    cluster.add_node("n", cards("n", 80))
    pod = cluster.add_pod("blue", gpu=200)
    objects = {"pods": pod, "gpureports": None}
    if age:
        report = desk.news(await surveyed(cluster, desk, later=-age), "blue")
        objects["gpureports"] = {"spec": encode(report)}

    async def find(resource, *_):
        return (found := objects[resource.plural]) and json.dumps(found).encode()

    monkeypatch.setattr(explaining, "PATIENCE_SECONDS", 0)
    answer = await explaining.explain_own(SimpleNamespace(find=find), "pod/p", "blue")
    (told,) = answer.explanations
    said = " ".join([told.summary, *told.warnings, *told.advice])
    assert "The scheduler last said: 0/3 nodes" in said
    assert ("out of date" if age else "does not say why") in said
    assert bool(told.as_of and told.as_of.stale) == bool(age)


def test_an_old_report_never_passes_for_new():
    assert "out of date" not in age_sentence(age_of(time.time() - 5))
    for seconds in (-STALE_SECONDS - 60, STALE_SECONDS + 60):
        assert "out of date" in age_sentence(age_of(time.time() + seconds))
