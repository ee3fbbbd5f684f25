"""The line of waiting pods that the server keeps, with no browser and no cluster."""

import asyncio
import json
from contextlib import ExitStack

import msgspec
import pytest

from benchmarks.list_server import serve_lists
from gpuslice.domain import names
from gpuslice.kube.api import connect
from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.pacing import Background
from gpuslice.ui.board import Board
from gpuslice.ui.line import Line
from gpuslice.ui.observer import Observer
from tests.build import decode
from tests.stack import cards, pod_manifest
from tests.support.explaining import Stored, as_lists, dry_run_of, owned, refused
from tests.support.fleet import Fleet


@pytest.fixture
def fleet():
    fleet = Fleet()
    fleet.add_node("a", cards("a", 16))
    fleet.place("red/web", "a", 0, 0, 12)
    return fleet


class Posted:
    def __init__(self, fleet, api=None):
        self.fleet, self.api, self.posts = fleet, api or Stored(), []
        self.line = Line(self.api, self.posts.append, Background())

    async def read(self):
        await self.line.take(await dry_run_of(self.fleet, self.api))

    async def explain_all(self):
        await self.read()
        while await self.line.explain_next():
            pass
        return self.rows

    async def ask(self, key):
        pods = (decode(it, ExplainedPod) for it in self.fleet.pods)
        return await self.line.explain(key, {it.metadata.key: it for it in pods})

    @property
    def rows(self):
        self.line.post()
        return self.posts[-1].entries

    @property
    def verdicts(self):
        return [it.verdict for it in self.rows]


async def test_a_long_line_is_listed_at_once_and_explained_in_turn(fleet, monkeypatch):
    monkeypatch.setattr("gpuslice.ui.line.MOST_EXPLAINED", 2)
    for name in "xyz":
        fleet.submit(f"red/{name}", 0, 8)
    await (posted := Posted(fleet)).read()
    assert [it.on_demand for it in posted.posts[0].entries] == [False, False, True]
    assert await posted.line.explain_next()
    assert posted.verdicts == ["does-not-fit", "", ""]
    # What has no explanation goes before what has an old one.
    del fleet.pods[0]
    await posted.read()
    assert await posted.line.explain_next()
    assert posted.verdicts == ["does-not-fit", "fits", ""]
    assert posted.rows[0].at < posted.rows[1].at
    assert await posted.line.explain_next()
    assert not await posted.line.explain_next()
    assert posted.verdicts == ["fits", "fits", ""]
    assert (await posted.ask("red/z")).told.summary == "would go to a"


async def test_like_pods_count_as_one_explanation(fleet, monkeypatch):
    monkeypatch.setattr("gpuslice.ui.line.MOST_EXPLAINED", 2)
    for index in range(230):
        pod = owned(fleet.submit(f"red/sweep-{index}", 0, 8), "Job", "sweep")
        pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"] = str(index)
    fleet.submit("red/z", 0, 2)
    await (posted := Posted(fleet)).explain_all()
    assert posted.verdicts == ["does-not-fit"] * 230 + ["fits"]
    assert (await posted.ask("red/sweep-7")).told.subject == "pod red/sweep-7"


async def test_pods_of_one_owner_each_show_their_own_trouble(fleet):
    for index in range(2):
        pod = owned(fleet.submit(f"red/db-{index}", 0, 2), "StatefulSet", "db")
        claim = {"claimName": f"data-db-{index}"}
        pod["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": claim}]
        refused(pod, f'persistentvolumeclaim "data-db-{index}" not found')
    first, second = map(str, await Posted(fleet).explain_all())
    assert ("data-db-0" in first, "data-db-1" in first) == (True, False)
    assert ("data-db-0" in second, "data-db-1" in second) == (False, True)


async def test_a_pod_that_asks_for_nvidias_resource_has_a_row_with_the_way_to_opt_in(fleet):
    pod = fleet.pods[0] = pod_manifest("plain", **{names.NVIDIA_GPU: 1})
    pod["metadata"] |= {"namespace": "red", "uid": "plain"}
    pod["spec"]["schedulerName"] = "default-scheduler"
    (row,) = await Posted(fleet).explain_all()
    assert (row.pods, row.verdict) == (["red/plain"], "does-not-fit")
    assert names.CONVERT_NVIDIA_GPU in " ".join(row.sections["Help"])


async def test_a_gated_group_is_one_gang_and_asks_for_what_all_its_members_do(fleet):
    for index in range(4):
        pod = fleet.submit(f"red/train-{index}", 0, 2)
        pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] = "train"
        pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] = "4"
        pod["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/admission"}]
    fleet.pods[1]["spec"]["containers"][0]["resources"] = {}
    (row,) = await Posted(fleet).explain_all()
    assert (row.gang, len(row.pods)) == ("red/train", 4)
    assert "3 of 4 members fit" in row.summary
    assert row.sections["Asks for"] == ["2Gi on one card, for each of 3 pods", "no GPU, for 1 pod"]
    del fleet.pods[0]
    (row,) = await Posted(fleet).explain_all()
    assert row.summary.endswith("has room for all 4 pods, on a")


async def test_whoever_asks_goes_before_the_work_in_hand_even_for_a_pod_that_is_new(fleet):
    reached = asyncio.Event()

    class HangsForRed(Stored):
        async def list_page(self, resource, namespace, query):
            if namespace == "red" and not reached.is_set():
                reached.set()
                await asyncio.Event().wait()
            return await super().list_page(resource, namespace, query)

    fleet.submit("red/x", 0, 8)
    await (posted := Posted(fleet, HangsForRed())).read()
    unasked = asyncio.create_task(posted.line.explain_next())
    await reached.wait()
    fleet.submit("blue/new", 0, 4)
    assert (await posted.ask("blue/new")).told.summary == "would go to a"
    assert await posted.ask("red/web") is await posted.ask("red/none") is None
    assert await unasked
    assert await posted.line.explain_next()
    assert posted.verdicts == ["does-not-fit"]


async def test_a_search_that_is_cut_short_says_so_and_is_finished_in_its_turn(fleet, monkeypatch):
    monkeypatch.setattr("gpuslice.ui.line.ASKED_SECONDS", 0)
    fleet.submit("red/x", 0, 8)["spec"]["priority"] = 10
    await (posted := Posted(fleet)).read()
    told = (await posted.ask("red/x")).told
    assert (told.evicts, "was cut short, so there may be some" in told.advice[0]) == ([], True)
    assert await posted.line.explain_next()
    told = (await posted.ask("red/x")).told
    assert (told.evicts, "cut short" in str(told)) == (["red/web"], False)


async def test_a_reason_is_renewed_in_a_quiet_cluster_and_outlasts_the_api_server(
    fleet, tmp_path, monkeypatch
):
    monkeypatch.setattr("gpuslice.ui.observer.REREAD_SECONDS", 0)
    fleet.submit("red/x", 0, 2)["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] = "g"
    lists, board = as_lists(fleet), Board()

    async def waiting_once(holds):
        async with asyncio.timeout(60):
            while True:
                waiting = json.loads(board.news([])).get("waiting", {}).get("value")
                if waiting and holds(waiting):
                    return waiting
                await asyncio.sleep(0.05)

    with ExitStack() as server:
        async with connect(server.enter_context(serve_lists(lists, tmp_path)), retries=0) as api:
            observer = Observer(api, board, "c")
            running = asyncio.create_task(observer.run())
            await waiting_once(lambda it: "no PodGroup" in str(it))
            group = {"metadata": {"name": "g", "namespace": "red"}, "spec": {"minMember": 1}}
            lists["podgroups"] = [msgspec.Raw(msgspec.json.encode(group))]
            await waiting_once(lambda it: "would go to a" in str(it))
            assert (await observer.explain("red", "x")).gang == "red/g"
            await asyncio.to_thread(server.close)
            waiting = await waiting_once(lambda it: it["problem"])
            running.cancel()
            await asyncio.wait([running])
    assert "no answer from the API server" in waiting["problem"]
    (row,) = waiting["entries"]
    assert (row["summary"], 0 < row["at"] <= waiting["at"]) == ("would go to a", True)
