"""Evictions on a real API server, under the chart's own accounts."""

import asyncio
import json

import pytest

from gpuslice.domain import names
from gpuslice.domain.reasons import Reason
from gpuslice.kube import evictions
from gpuslice.kube.api import ApiError, KubeError, connect
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.evictions import Cause, Evictor
from gpuslice.kube.objects import Pod
from gpuslice.kube.resources import CONFIG_MAPS, NODES
from gpuslice.kube.resources import PODS as POD_RESOURCE
from tests.accounts import credentials
from tests.build import decode
from tests.evictions.scene import RECLAIM, add_job, allow, made_by, marks, recorded, running
from tests.proxy import Fault
from tests.support.cluster import NAMESPACES, PODS
from tests.support.wait import eventually_async

HISTORY = f"{NAMESPACES}/default/configmaps/gpuslice-history"


@pytest.fixture
def admin(control_plane):
    return control_plane.admin


@pytest.fixture
async def api(control_plane, proxy):
    kubeconfig = credentials(control_plane, "extender", server_of=proxy.kubeconfig)
    async with connect(kubeconfig, retries=0) as connected:
        yield connected


def workers(admin, *pods, **terms):
    job = add_job(admin, "train", **terms)
    return [(running(admin, name, **made_by(job)), RECLAIM) for name in pods]


async def test_victims_go_in_order_each_with_its_record_and_event(stack, admin, api, proxy):
    stack.add_namespace("other")
    release = Cause(reason=Reason.RELEASED, for_pod="other/b-1")
    victims = [*workers(admin, "c", "a"), (running(admin, "b", "other"), release)]
    events, told = EventRecorder(api, "test"), []
    await Evictor(api, events).evict(victims, lambda pod: told.append(pod.metadata.name))
    assert told == ["c", "a", "b"]
    assert marks(admin, "a") == {"terminating", "stamped"}
    assert admin.get(f"{PODS}/a")["metadata"]["finalizers"] == ["example.com/theirs"]
    assert (recorded(admin), recorded(admin, "other")) == (["a", "c"], ["b"])
    steps = [
        next((it for it in ("eviction", "configmaps") if it in line), "stamp")
        for line in proxy.writes()
    ]
    assert steps == ["eviction"] * 3 + ["stamp"] * 3 + ["configmaps"] * 5 + ["eviction"] * 3
    await events.flush()
    assert "for a pod in namespace red of team red" in stack.events("Reclaimed")[0]
    assert "a-0" not in str(admin.list("/api/v1/events") + admin.list("/api/v1/configmaps"))
    types = {it["reason"]: it["type"] for it in admin.list("/api/v1/events")}
    assert (types["Reclaimed"], types["GangReleased"]) == ("Normal", "Warning")


async def test_victims_with_no_budget_go_after_those_that_have_one(admin, api):
    victims, told = workers(admin, "a", "b", "guarded"), []
    unbudgeted = {pod.metadata.uid for pod, _ in victims[:2]}
    await Evictor(api, None).evict(victims, lambda pod: told.append(pod.metadata.name), unbudgeted)
    assert (told[0], sorted(told[1:])) == ("guarded", ["a", "b"])


async def test_a_job_with_its_own_terms_keeps_count(admin, api):
    await Evictor(api, None).evict(workers(admin, "a", backoffLimit=3))
    assert marks(admin, "a") == {"terminating", "stamped", "tracked"}


async def test_a_pod_that_goes_by_itself_is_no_victim(admin, api):
    victims, told = workers(admin, "finished", "terminating", "last"), []
    victims += [(running(admin, name), RECLAIM) for name in ("gone", "replaced")]
    admin.patch(f"{PODS}/finished/status", {"status": {"phase": "Succeeded"}})
    admin.delete(f"{PODS}/terminating", 30)
    for name in ("gone", "replaced"):
        admin.delete(f"{PODS}/{name}")
    running(admin, "replaced")
    await Evictor(api, None).evict(victims, lambda pod: told.append(pod.metadata.name))
    assert told == recorded(admin) == ["last"]
    assert (marks(admin, "finished"), marks(admin, "replaced")) == ({"tracked"}, set())


async def test_a_failed_rehearsal_writes_nothing(admin, api, proxy):
    victims = workers(admin, "a", "b")
    allow(admin, 0)
    with pytest.raises(ApiError, match="disruption budget"):
        await Evictor(api, None).evict(victims)
    assert proxy.writes() == proxy.writes("/eviction")


async def test_a_refusal_on_the_way_is_undone_for_those_that_stay(admin, api):
    victims = workers(admin, "a", "b", "c")
    allow(admin, 1)
    with pytest.raises(ApiError, match="disruption budget"):
        await Evictor(api, None).evict(victims)
    assert [marks(admin, it) for it in "abc"] == [{"terminating", "stamped"}, *[{"tracked"}] * 2]
    assert recorded(admin) == ["a"]


async def test_a_leader_that_loses_its_lease_evicts_no_more(admin, api):
    told = []
    evictor = Evictor(api, None, lambda: "not the leader" if told else None)
    with pytest.raises(KubeError, match="not the leader"):
        await evictor.evict(workers(admin, "a", "b"), told.append)
    assert (marks(admin, "b"), recorded(admin)) == ({"tracked"}, ["a"])


async def test_only_a_job_needs_its_stamp_and_nobody_needs_the_history(stack, admin, api, proxy):
    events = EventRecorder(api, "test")
    proxy.faults += [Fault("PATCH", 100, status=403)]
    with pytest.raises(ApiError, match="403"):
        await Evictor(api, events).evict([*workers(admin, "a"), (running(admin, "b"), RECLAIM)])
    assert (marks(admin, "a"), marks(admin, "b")) == ({"tracked"}, set())
    await Evictor(api, events).evict([(running(admin, "c"), RECLAIM)])
    assert (marks(admin, "c"), recorded(admin)) == ({"terminating"}, [])
    await events.flush()
    assert "missing from gpuslice history" in stack.events("HistoryNotWritten")[0]


async def test_an_eviction_whose_reply_is_lost_keeps_its_record(admin, api, proxy):
    proxy.faults += [Fault("/eviction"), Fault("/eviction", lose_reply=True)]
    proxy.faults += [Fault("/configmaps", status=500)]
    told = []
    await Evictor(api, None).evict(workers(admin, "a"), told.append)
    assert (len(told), marks(admin, "a"), recorded(admin)) == (1, {"terminating", "stamped"}, ["a"])


async def break_off(api, proxy, victim):
    """As if the process had died just before the eviction."""
    proxy.faults += [Fault("/eviction"), Fault("/eviction", status=504)]
    with pytest.raises(ApiError, match="504"):
        await Evictor(api, None).evict([victim])


async def test_the_next_leader_undoes_what_was_broken_off(admin, api, proxy, monkeypatch):
    for victim in workers(admin, "a", "finished", "late"):
        await break_off(api, proxy, victim)
    assert (marks(admin, "a"), recorded(admin)) == ({"stamped"}, ["a", "finished", "late"])
    monkeypatch.setattr(evictions, "REPAIR_SECONDS", 0.01)
    closed, asked = ["a standby"], []
    evictor = Evictor(api, None, lambda: asked.append(1) or next(iter(closed), None))
    for pod in admin.list(PODS):
        evictor.pod_changed(decode(pod, Pod))
    admin.delete(f"{PODS}/late", 30)
    admin.patch(f"{PODS}/finished/status", {"status": {"phase": "Succeeded"}})
    evictor.pod_gone("default/finished")
    repairing = asyncio.create_task(evictor.run())
    try:
        await eventually_async(lambda: len(asked) > 3)
        assert marks(admin, "finished") == {"stamped"}
        closed.clear()
        await eventually_async(lambda: marks(admin, "finished") == {"tracked"})
        # A young stamp may be that of a command that is still at work.
        assert marks(admin, "a") == {"stamped"}
        monkeypatch.setattr(evictions, "ABANDONED_SECONDS", 0)
        proxy.faults.append(Fault("/configmaps", status=500))
        await eventually_async(lambda: marks(admin, "a") == {"tracked"})
    finally:
        repairing.cancel()
    assert recorded(admin) == ["late"]


async def test_a_second_attempt_takes_over_the_first(admin, api, proxy):
    first, second, third = workers(admin, "a", "b", "c")
    for victim in (first, third):
        await break_off(api, proxy, victim)
    allow(admin, 2)
    with pytest.raises(ApiError, match="disruption budget"):
        await Evictor(api, None).evict([first, second, third])
    assert (recorded(admin), marks(admin, "c")) == (["a", "b"], {"tracked"})


async def test_writers_lose_none_of_each_others_records_whatever_else_is_there(admin, api):
    async def evict_each(pods):
        victims = [[(running(admin, name), RECLAIM)] for name in pods]
        await asyncio.gather(*(Evictor(api, None).evict(it) for it in victims))

    await evict_each("abcdef")
    assert recorded(admin) == list("abcdef")
    admin.patch(HISTORY, {"data": {"junk": "x" * 1_040_000}, "binaryData": {"more": "AAAA" * 2000}})
    await evict_each("ghijkl")
    assert recorded(admin) == list("abcdefghijkl")


async def test_a_forged_stamp_does_no_harm(admin, api):
    forged = json.dumps({"version": 1, "attempt": "../x", "untracked": True})
    victims = [
        (running(admin, name, annotations={names.EVICTING: text}), RECLAIM)
        for name, text in (("a", forged), ("b", "[" * 9000))
    ]
    await Evictor(api, None).evict(victims)
    assert recorded(admin) == ["a", "b"]


async def test_an_agent_can_neither_evict_nor_untrack_a_pod_nor_write_history(stack, admin):
    stack.add_node("n")
    ((pod, _),) = workers(admin, "a")
    async with connect(credentials(stack.plane, "agent", "n")) as api:
        with pytest.raises(ApiError, match="403"):
            await evictions.evict(api, pod.metadata)
        with pytest.raises(ApiError, match="403"):
            await api.patch(CONFIG_MAPS, "gpuslice-history", {"data": {}}, "default")
        with pytest.raises(ApiError, match="only its own"):
            untracked = {"metadata": {"finalizers": ["example.com/theirs"]}}
            await api.patch(POD_RESOURCE, "a", untracked, "default")
    assert marks(admin, "a") == {"tracked"}


async def test_the_scheduler_may_write_only_the_historys_data_and_kept_room(stack, admin, api):
    admin.create(f"{NAMESPACES}/default/configmaps", {"metadata": {"name": "theirs"}})
    for request in (
        lambda: api.get(CONFIG_MAPS, "theirs", "default"),
        lambda: api.patch(CONFIG_MAPS, "theirs", {"data": {"a": "b"}}, "default"),
        lambda: api.create(CONFIG_MAPS, {"metadata": {"name": "new"}}, "default"),
    ):
        with pytest.raises(ApiError, match="403"):
            await request()
    await Evictor(api, None).evict([(running(admin, "a"), RECLAIM)])
    for edit in ({"metadata": {"labels": {"grafana_dashboard": "1"}}}, {"immutable": True}):
        with pytest.raises(ApiError, match="only the data"):
            await api.patch(CONFIG_MAPS, "gpuslice-history", edit, "default")
    admin.patch(HISTORY, {"metadata": {"labels": {"backup": "daily"}}})
    await Evictor(api, None).evict([(running(admin, "b"), RECLAIM)])
    assert recorded(admin) == ["a", "b"]
    stack.add_node("n")
    await api.patch(NODES, "n", {"metadata": {"annotations": {names.KEPT_ROOM: "{}"}}})
