"""Four hours of a small cluster, as its components export them and two jobs scrape them.

Times are in minutes. Node a's agent is down from 100 to 130, and Prometheus from 160 to 190.
Node c joins at 20 and leaves, empty, at 90. Node d goes silent at 200, with a pod on it.
"""

from importlib import import_module

from prometheus_client import REGISTRY

from gpuslice_extender.metrics import BINDS, SchedulerCollector
from tests.scheduling.play import Play, quota
from tests.support.metered import MeteredNode, bound_pod
from tests.support.prometheus import scraped

START = 1_772_323_200  # 2026-03-01
MINUTES = 240


def at(minute):
    return START + 60 * minute


def owned_by(kind, name):
    return [{"kind": kind, "name": name, "controller": True}]


def replica(name, card):
    labels = {"team": "007", "pod-template-hash": "5d"}
    owners = owned_by("ReplicaSet", "chat-5d")
    return bound_pod(
        name, "b", 60, 40, card=card, start=START, labels=labels, ownerReferences=owners
    )


NOTEBOOK = bound_pod("lab/notebook", "a", 100, 80, start=START, labels={"team": "1e5"})
CHATS = replica("ml/chat-1", 0), replica("ml/chat-2", 1)
FULL = bound_pod("batch/job", "c", 100, 80, start=at(30), labels={"team": "old"})
RELABELLED = FULL | {"metadata": FULL["metadata"] | {"labels": {"team": "2024-01"}}}
# It has the name of a pod that came before it, and no scrape falls within its 36 seconds.
BRIEF = bound_pod("batch/job", "c", 100, 80, start=at(70) + 10, uid="again")
LOST = bound_pod("edge/lost", "d", 50, 8, start=START)


def _agents():
    """Each scrape of an agent, once a minute."""
    a, b, c, d = (MeteredNode(*it) for it in zip("abcd", ("H100", "H100", "T4", "T4"), strict=True))
    for minute in range(MINUTES + 1):
        now = at(minute)
        if minute == 130:
            a = MeteredNode("a")
        if not 100 < minute < 130:
            a.read(now, (NOTEBOOK, 0, 8))
            yield minute, a
        b.read(now, (CHATS[0], 10, 10), (CHATS[1], 20, 16))
        yield minute, b
        if 20 <= minute <= 90:
            job = FULL if minute < 40 else RELABELLED
            c.read(now, *[(job, 100, 80)] * (30 <= minute <= 60))
            yield minute, c
            for second in (10, 46) * (minute == 70):
                c.read(now + second, (BRIEF, 50, 40))
        if minute <= 200:
            d.read(now, (LOST, 50, 8))
            yield minute, d


def _control_plane():
    for module in (
        "gpuslice_extender.webhook.service",
        "gpuslice_reconciler.controller",
        "gpuslice_nodeagent.slices.device_plugin",
    ):
        import_module(module)
    play = Play(a=[80] * 4)
    play.quotas(quota("red", least=100, most=400))
    play.pods("red", 2, team="red", gpu=100)
    play.run()
    scheduler = SchedulerCollector(play.scheduler, lambda: True)
    for minute in (MINUTES - 1, MINUTES):
        BINDS.inc()
        counters = (it for it in REGISTRY.collect() if it.type in ("counter", "histogram"))
        yield from scraped((*counters, *scheduler.collect()), at(minute), {"job": "control"})


def lines():
    yield from _control_plane()
    for minute, node in _agents():
        if not 160 < minute < 190:
            families = list(node.collector.collect())
            target = {"instance": node.name, "namespace": "gpuslice", "pod": "agent"}
            yield from scraped(families, at(minute), target | {"job": "chart"})
            if minute % 2 == 0:
                other = target | {"job": "other"}
                # This job is mended near the end.
                yield from scraped(families, at(minute), other, honor_labels=minute > 220)
