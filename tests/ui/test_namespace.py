"""A namespace's page joins its report with its pods, which are newer."""

import json

from gpuslice.reports.explain.pods import ExplainedPod
from gpuslice.reports.own.desk import Desk
from gpuslice.reports.own.survey import Survey
from gpuslice.ui.board import Board
from gpuslice.ui.namespace import post_namespace
from tests.build import decode
from tests.stack import cards
from tests.support.explaining import Stored, dry_run_of, owned, refused
from tests.support.fleet import Fleet
from tests.support.kinds import gang


def shown(fleet, report):
    own = [decode(it, ExplainedPod) for it in fleet.pods if it["metadata"]["namespace"] == "blue"]
    post_namespace(board := Board(), report, own)
    return {topic: it["value"] for topic, it in json.loads(board.news([])).items()}


async def test_like_pods_and_gangs_are_one_row_and_the_pods_say_who_still_waits():
    fleet, desk = Fleet(), Desk()
    fleet.add_node("a", cards("a", 16))
    fleet.place("red/secret", "a", 0, 0, 12)
    fleet.submit("red/secret-too", 0, 8)["spec"]["priority"] = 9
    for number in range(3):
        owned(fleet.submit(f"blue/job-{number}", 0, 8), "Job", "job")["spec"]["priority"] = 5
        fleet.submit(f"blue/train-{number}", 0, 6)["metadata"]["annotations"] = gang("train", 3)
    desk.take(survey := Survey(await dry_run_of(fleet)))
    for namespace, kind in desk.to_explain(survey):
        await desk.explain(Stored(), survey, namespace, kind)
    report = desk.news(survey, "blue")

    fleet.pods = [it for it in fleet.pods if it["metadata"]["name"] != "job-0"]
    fleet.place("blue/started", "a", 0, 10, 4)
    refused(fleet.submit("blue/new", 0, 9), "0/1 nodes are available")
    page = shown(fleet, report)
    rows = page["waiting"]["entries"]
    assert [(it["gang"], len(it["pods"]), it["place"], bool(it["summary"])) for it in rows] == [
        ("", 2, 3, True),
        ("blue/train", 3, 5, True),
        ("", 1, 0, False),
    ]
    assert rows[-1]["sections"] == {"Scheduler": ["0/1 nodes are available"]}
    assert [it["pod"] for it in page["own"]["running"]] == ["blue/started"]
    assert (page["own"]["inLine"], page["own"]["stale"]) == (5, False)
    assert "secret" not in json.dumps(page)

    report.at -= 3_600
    assert shown(fleet, report)["own"]["stale"]
    without = shown(fleet, None)
    assert (without["own"]["at"], without["waiting"]["total"]) == (0, 4)
