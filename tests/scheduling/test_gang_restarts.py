"""A gang that loses all its members keeps its room if its owner makes them again."""

import pytest

from gpuslice.domain import names
from gpuslice.domain.gang_unit import OwnerKind
from gpuslice.domain.kept_room import KeptMember, decode_kept
from gpuslice.scheduling.pods import JobTerms
from tests.scheduling.operators import (
    ALL,
    JOBSET,
    Stage,
    job_spec,
    of_deployment,
    of_group,
    of_job,
    of_jobset,
    replicated_job,
    size,
    template,
)
from tests.scheduling.play import quota

SPEC = {"replicatedJobs": [replicated_job("w", 2, 2)]}


def attempt(number):
    for pod in of_jobset("set", "w", 2, 2, labels={f"{JOBSET}restart-attempt": str(number)}):
        pod["metadata"]["uid"] += f".{number}"
        pod["metadata"]["ownerReferences"][0]["uid"] += f".{number}"
        yield pod


def running(cards=4):
    """A JobSet, with a gang behind it that is older than its next pods will be."""
    play = Stage(cards)
    play.put(OwnerKind.JOBSET, "set", SPEC)
    play.add(*attempt(0))
    play.run(), play.gang("next", 2, gpu=100)
    assert play.run() == {"set": 4}
    return play


@pytest.mark.parametrize("fails_over", [False, True])
def test_a_jobset_that_restarts_keeps_its_cards(fails_over):
    play = running()
    play.end_all("set"), play.run(20)
    if fails_over:
        play.fail_over()
    assert play.run(20) == {}
    play.add(*attempt(1))
    assert play.run() == {"set": 4}


def test_the_room_waits_for_the_last_old_pod_and_no_equal_counts_on_those_that_terminate():
    play = running(5)
    play.pods("lower", 1, gpu=100, priority=-1)
    old = [uid for uid in play.nodes if uid.startswith("set")]
    for uid in old:
        play.terminate(uid, grace=300)
    play.run(20), play.end(*old[1:]), play.run(200), play.end(old[0]), play.run(50)
    play.add(*attempt(1))
    assert (play.run(), play.evicted) == ({"set": 4, "lower": 1}, [])


def test_a_gang_of_two_workloads_keeps_the_room_of_both():
    play, stated = Stage(2), size(2) | {names.GANG_NAME: "pair"}
    for job in "ab":
        play.put(OwnerKind.JOB, job, job_spec(1, stated))
        play.add(of_job(f"pair-{job}", job, stated))
    play.run(), play.pods("other", 1, gpu=100)
    play.terminate("pair-a"), play.terminate("pair-b")
    play.end("pair-a"), play.run(), play.end("pair-b"), play.run()
    play.add(*(of_job(f"pair-{job}2", job, stated) for job in "ab"))
    assert play.run() == {"pair": 2}


def test_the_room_is_given_up_if_no_pod_comes():
    play = running()
    play.end_all("set")
    assert (play.run(55), play.run(10)) == ({}, {"next": 2})


@pytest.mark.parametrize("fails_over", [False, True])
@pytest.mark.parametrize("word_is_late", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        None,
        {"spec": SPEC, "deletionTimestamp": "2026-01-01T00:00:00Z"},
        {"spec": SPEC | {"suspend": True}},
        {"spec": SPEC, "status": {"conditions": [{"type": "Failed", "status": "True"}]}},
        {"spec": SPEC, "status": {"conditions": [{"type": "Completed", "status": "True"}]}},
    ],
    ids=["gone", "deleted", "suspended", "failed", "completed"],
)
def test_an_owner_that_makes_no_more_pods_keeps_nothing(change, word_is_late, fails_over):
    play = running()
    if word_is_late:
        play.end_all("set"), play.run()
    play.put(OwnerKind.JOBSET, "set", **change) if change else play.delete(OwnerKind.JOBSET, "set")
    play.end_all("set")
    if fails_over:
        play.fail_over()
    assert play.run() == {"next": 2}


@pytest.mark.parametrize(
    ("stated", "replicas", "kept"), [(ALL, 0, 0), (ALL, 1, 1), (size(3), 2, 0)]
)
def test_one_that_is_scaled_down_keeps_only_what_it_can_start(stated, replicas, kept):
    play = Stage(3)
    play.put(OwnerKind.DEPLOYMENT, "web", {"replicas": 3, "template": template(stated)})
    play.add(*(of_deployment(f"web-{it}", "web", "a", stated) for it in range(3)))
    play.run(), play.pods("other", 3, gpu=100)
    play.put(OwnerKind.DEPLOYMENT, "web", {"replicas": replicas, "template": template(stated)})
    play.end_all("web")
    assert play.run() == {"other": 3 - kept}


@pytest.mark.parametrize(("groups", "others"), [(2, 0), (1, 2)])
def test_a_leaders_group_keeps_its_room_unless_it_was_scaled_away(groups, others):
    play, group = Stage(2), {"leaderWorkerTemplate": {"size": 2, "workerTemplate": template(ALL)}}
    play.put(OwnerKind.LEADER_WORKER_SET, "lws", group | {"replicas": 2})
    play.add(*(of_group("lws", 1, it, 2) for it in range(2)))
    play.run(), play.pods("other", 2, gpu=100)
    play.put(OwnerKind.LEADER_WORKER_SET, "lws", group | {"replicas": groups})
    play.end_all("lws")
    assert play.run()["other"] == others


def test_a_job_keeps_it_while_it_backs_off_and_not_once_its_new_pods_do_not_fit():
    play = Stage(2)
    play.scheduler.job_changed("job", JobTerms(own=False))
    play.put(OwnerKind.JOB, "job", job_spec(2))
    play.add(of_job("job-0", "job"), of_job("job-1", "job"))
    play.run(), play.pods("other", 1, gpu=100), play.end_all("job")
    assert play.run(300) == {}
    play.add(*(of_job(f"job-{it}", "job", gpu=200) for it in (2, 3)))
    assert play.run() == {"other": 1}


@pytest.mark.parametrize("right", ["priority", "min"])
def test_whoever_could_have_evicted_it_takes_the_room_at_once(right):
    play = running()
    play.quotas(*[quota("red", 100)] * (right == "min"))
    play.end_all("set"), play.run()
    play.submit("urgent", gpu=100, team="red", priority=10 * (right == "priority"))
    assert (play.run(), play.evicted) == ({"urgent": 1}, [])


def test_a_gang_that_is_evicted_whole_keeps_none_of_its_room():
    play = running()
    play.submit("urgent", gpu=100, priority=10)
    assert play.run() == {"urgent": 1, "next": 2}


def test_a_gang_that_keeps_restarting_starves_no_reservation():
    play = running()
    play.run(1_000), play.end_all("set")
    assert play.run() == {"next": 2}


def test_a_lost_members_record_is_read_with_and_without_its_gang():
    entry = '{"version":1,"kept":[{"keptFor":"member","uid":"u","namespace":"ns"%s}]}'
    named = ',"member":{"gang":"ns/set","owner":["JobSet","ns/set"],"role":"w"}'
    member = KeptMember("ns/set", (OwnerKind.JOBSET, "ns/set"), role="w")
    assert [decode_kept(entry % it)[0].member for it in ("", named)] == [None, member]
