import pytest

from gpuslice.scheduling.placing.holds import PROVISIONING_SECONDS, VOLUME_HOLD_SECONDS
from tests.build import scheduler_with, unbound
from tests.stack import cards

VOLUMES = {
    "default/data": {"name": "v", "persistentVolumeClaim": {"claimName": "data"}},
    "default/pod-scratch": {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {}}},
}


def provisioning(claim="default/data", on="a", filtered=True):
    scheduler = scheduler_with(a=cards("a", 16), b=cards("b", 16))
    pod = unbound("pod", gpu=100, spec={"volumes": [VOLUMES[claim]]})
    scheduler.pod_pending(pod, None, 0)
    if filtered:
        assert scheduler.filter(pod, ["a", "b"], 0, pick=True).nodes == ["a"]
    scheduler.volume_changed(claim, on, 0)
    return scheduler


def free_nodes(scheduler, now):
    scheduler.tick(now)
    return scheduler.filter(unbound("", gpu=100), ["a", "b"], now).nodes


@pytest.mark.parametrize("claim", VOLUMES)
def test_a_slice_is_held_while_the_volume_is_made_and_a_little_longer(claim):
    scheduler = provisioning(claim)
    assert [free_nodes(scheduler, now) for now in (6, 60, 590)] == [["b"]] * 3
    scheduler.volume_changed(claim, None, 590)
    assert free_nodes(scheduler, 595) == ["b"]
    assert free_nodes(scheduler, 590 + VOLUME_HOLD_SECONDS) == ["a", "b"]


def test_the_hold_moves_to_the_node_that_kube_scheduler_chose():
    assert free_nodes(provisioning(on="b"), 1) == ["a"]


def test_a_restarted_extender_holds_the_slice_again():
    assert free_nodes(provisioning(filtered=False), 1) == ["b"]


def test_a_volume_that_never_comes_does_not_hold_a_slice_for_ever():
    scheduler = provisioning()
    assert free_nodes(scheduler, PROVISIONING_SECONDS) == ["b"]
    assert free_nodes(scheduler, PROVISIONING_SECONDS + VOLUME_HOLD_SECONDS) == ["a", "b"]
