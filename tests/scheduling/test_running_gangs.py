"""A gang that has been running, and the members that its controller will or will not make."""

import pytest

from gpuslice.domain.gang import SCHEDULER_PLUGINS, VOLCANO
from gpuslice.domain.gang_unit import OwnerKind
from gpuslice.scheduling.promise import State
from tests.scheduling.operators import (
    ALL,
    Stage,
    job_spec,
    of_deployment,
    of_job,
    of_ray,
    size,
    template,
)

RAY = {"scheduling.k8s.io/group-name": "ray"}
TRAIN = {"scheduling.x-k8s.io/pod-group": "train"}
either_leader = pytest.mark.parametrize("fails_over", [False, True])


def ray(cards, pods, **options):
    play = Stage(cards, **options)
    play.put(VOLCANO, "ray", {"minMember": pods})
    play.add(*(of_ray(f"ray-{it}", "workers", RAY) for it in range(pods)))
    assert play.run() == {"ray": pods}
    return play


def evicted_in_time(play, fails_over):
    play.run()
    if fails_over:
        play.fail_over()
    play.run(150)
    return sorted(play.evicted)


@either_leader
@pytest.mark.parametrize("records", [True, False], ids=["bound-by-us", "bound-by-0.2"])
def test_a_gang_that_grows_keeps_running_and_takes_room_as_it_comes(fails_over, records):
    play = ray(4, 3, records=records)
    play.pods("other", 1, gpu=100)
    play.put(VOLCANO, "ray", {"minMember": 5})
    play.add(of_ray("ray-3", "workers", RAY), of_ray("ray-4", "workers", RAY))
    assert evicted_in_time(play, fails_over) == []
    play.end("other-0")
    assert evicted_in_time(play, fails_over) == []
    assert play.bound() == {"ray": 4}


@either_leader
@pytest.mark.parametrize("told_by", ["pod-group", "new-pod"])
def test_a_gang_that_grows_during_its_first_turn_has_grown(fails_over, told_by):
    play, stated = Stage(2), (RAY, RAY) if told_by == "pod-group" else (size(2), size(3))
    play.put(VOLCANO, "ray", {"minMember": 2})
    play.add(*(of_ray(f"ray-{it}", "workers", stated[0]) for it in range(2)))
    play.scheduler.tick(play.now)
    assert len(play.scheduler.view.promises(State.HELD)) == 2
    play.put(VOLCANO, "ray", {"minMember": 3})
    play.add(of_ray("ray-2", "workers", stated[1]))
    assert evicted_in_time(play, fails_over) == []
    assert (play.bound(), list(play.scheduler.view.part_bound_gangs())) == ({"ray": 2}, [])


@either_leader
def test_to_grow_back_after_shrinking_is_growth_too(fails_over):
    play = ray(3, 3)
    play.put(VOLCANO, "ray", {"minMember": 2})
    play.end("ray-2")
    play.pods("other", 1, gpu=100)
    play.put(VOLCANO, "ray", {"minMember": 3})
    play.add(of_ray("ray-3", "workers", RAY))
    assert evicted_in_time(play, fails_over) == []
    assert play.bound() == {"ray": 2, "other": 1}


@either_leader
def test_a_growing_gang_is_not_released_while_too_few_exist_to_start_afresh(fails_over):
    play = ray(2, 2)
    play.put(VOLCANO, "ray", {"minMember": 4})
    play.add(*(of_ray(f"ray-{it}", "workers", RAY, gpu=200) for it in (2, 3)))
    play.run(), play.end("ray-0")
    assert evicted_in_time(play, fails_over) == []


@either_leader
def test_a_gang_is_still_released_if_a_replacement_finds_no_room(fails_over):
    play = ray(3, 3)
    play.end("ray-2")
    play.submit("other", gpu=100)
    assert play.run(70) == {"ray": 2, "other": 1}
    play.add(of_ray("ray-3", "workers", RAY))
    assert evicted_in_time(play, fails_over) == ["ray-0", "ray-1"]


def deployment(cards, replicas, annotations):
    play = Stage(cards)
    play.put(OwnerKind.DEPLOYMENT, "web", {"replicas": replicas, "template": template(annotations)})
    play.add(*(of_deployment(f"old-{it}", "web", "a", annotations) for it in range(replicas)))
    assert play.run() == {"old": replicas}
    return play


@pytest.mark.parametrize("after", [size(2), size(4), ALL])
def test_a_deployment_rolls_out_one_surge_pod_at_a_time(after):
    play = deployment(8, 2, size(2))
    for index in range(2):
        play.add(of_deployment(f"new-{index}", "web", "b", after))
        assert play.run()["new"] == index + 1
        play.end(f"old-{index}")


@either_leader
def test_a_rollout_that_finds_no_room_leaves_the_old_pods_running(fails_over):
    play = deployment(2, 2, ALL)
    play.end("old-0")
    play.add(of_deployment("new-0", "web", "b", gpu=200))
    assert evicted_in_time(play, fails_over) == []


@either_leader
def test_a_workload_scaled_below_its_minimum_still_gets_its_replacements(fails_over):
    play = deployment(4, 4, size(4))
    play.put(OwnerKind.DEPLOYMENT, "web", {"replicas": 2})
    play.end("old-1", "old-2", "old-3")
    play.pods("other", 3, gpu=100)
    play.run(70)
    play.add(of_deployment("old-4", "web", "a", size(4)))
    assert evicted_in_time(play, fails_over) == []
    play.end("other-0")
    assert play.run() == {"old": 2, "other": 2}


def test_a_replacement_that_comes_first_leaves_the_other_ones_room_kept():
    play = Stage(4)
    sizes = {"ray-0": 100, "ray-1": 200, "ray-2": 100}
    play.add(*(of_ray(name, "workers", size(3), gpu=it) for name, it in sizes.items()))
    play.run()
    play.submit("other", gpu=100)
    play.end("ray-2", "ray-1")
    play.add(of_ray("ray-3", "workers", size(3)))
    assert play.run() == {"ray": 2}
    play.add(of_ray("ray-4", "workers", size(3), gpu=200))
    assert play.run() == {"ray": 3}


@either_leader
@pytest.mark.parametrize("status", [{"succeeded": 1}, {"failedIndexes": "0"}])
def test_a_jobs_next_pod_costs_nobody_though_the_finished_one_is_deleted(fails_over, status):
    play, spec = Stage(2), job_spec(2, completions=3)
    play.put(OwnerKind.JOB, "job", spec)
    play.add(of_job("job-0", "job"), of_job("job-1", "job"))
    play.run()
    play.end("job-0")
    play.put(OwnerKind.JOB, "job", spec, status)
    play.pods("other", 1, gpu=100)
    play.add(of_job("job-2", "job"))
    assert evicted_in_time(play, fails_over) == []
    assert play.bound() == {"job": 1, "other": 1}


def test_a_jobs_last_pod_starts_though_all_the_others_are_deleted():
    play = Stage(4)
    play.put(
        OwnerKind.JOB, "job", job_spec(4, completions=5), {"succeeded": 1, "failedIndexes": "0,2-3"}
    )
    play.add(of_job("job-4", "job", size(4)))
    assert play.run() == {"job": 1}


@either_leader
def test_a_succeeded_member_still_counts_once_it_is_deleted(fails_over):
    play = ray(2, 2)
    play.succeed("ray-0")
    play.scheduler.member_succeeded("ray-0", None)
    play.pods("other", 1, gpu=100)
    play.add(of_ray("ray-2", "workers", RAY))
    assert evicted_in_time(play, fails_over) == []


@pytest.mark.parametrize(
    ("earlier", "trainers", "starts"), [(1, 2, True), (1, 3, False), (3, 3, False)]
)
def test_an_initializer_counts_and_an_earlier_run_does_not(earlier, trainers, starts):
    play = Stage(2)
    play.put(SCHEDULER_PLUGINS, "train", {"minMember": 3})
    play.put(OwnerKind.JOB, "node", job_spec(trainers, {}))
    play.add(*(of_job(f"init-{it}", "init", {}, TRAIN) for it in range(earlier)))
    play.succeed(*play.specs)
    for index in range(trainers):
        assert play.run() == {}
        play.add(of_job(f"node-{index}", "node", {}, TRAIN))
    assert play.run() == ({"node": 2} if starts else {})
