"""A pod's excess goes with it, in a plan as on the card."""

from msgspec.structs import replace

from gpuslice.domain.inventory import Excess, Inventory
from gpuslice.domain.quantity import GI
from tests.build import scheduler_with, unbound
from tests.scheduling.calls import run
from tests.scheduling.scatter import cluster, put
from tests.stack import cards

EXCESS = Excess(
    pod_uid="greedy",
    namespace="default",
    pod="greedy",
    container="main",
    granted_bytes=20 * GI,
    excess_bytes=52 * GI,
)


def test_the_greedy_pod_alone_is_evicted_and_its_room_is_there_before_the_device_says_so():
    (card,) = cards("n", 80)
    scheduler = scheduler_with(n=[card])
    for name, memory in (("greedy", "20Gi"), ("modest", "6Gi")):
        run(scheduler, unbound(name, memory=memory), "n")
    full = replace(card, unmanaged_bytes=53 * GI, over_grant=(EXCESS,))
    scheduler.device_changed("n", Inventory(gpus=(full,), served_by_agent=False))
    urgent = unbound("urgent", memory="25Gi", spec={"priority": 10})
    assert scheduler.filter(urgent, ["n"], 0).nodes == []

    assert [it.uid for it in scheduler.room.make("urgent", 1).victims] == ["greedy"]

    scheduler.pod_gone("greedy", 1)
    assert scheduler.view.node("n").free(0).memory_bytes == (73 - 25) * GI
    assert scheduler.filter(urgent, ["n"], 1).nodes == ["n"]


def test_the_greedy_pod_is_moved_and_its_neighbour_is_not():
    play = cluster(a=[80], b=[80])
    put(play, "greedy", "a", 0, gpu=25), put(play, "modest", "a", 0, gpu=5)
    put(play, "fixed", "b", 0, gpu=70, labels={})
    play.add_node("a", (replace(*cards("a", 80), unmanaged_bytes=52 * GI, over_grant=(EXCESS,)),))
    play.submit("thirty", memory="30Gi")
    play.run(30)
    assert (play.evicted, play.nodes["thirty"], play.nodes["greedy+"]) == (["greedy"], "a", "b")
