"""Telling which container an anonymous Allocate call is for."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuslice_nodeagent.kubelet.checkpoint import CheckpointEntry
from gpuslice_nodeagent.kubelet.pod_resources import ListedPod
from gpuslice_nodeagent.pods.identify import Identified, KnownPod, Unidentified, identify


def known(name: str, uid: str = "", **slots: int) -> KnownPod:
    return KnownPod(uid or name, "default", name, slots or {"main": 1})


def listed(name: str, **ids: str) -> ListedPod:
    held = {container: frozenset(text.split()) for container, text in ids.items()}
    return ListedPod("default", name, held or {"main": frozenset()})


def entry(uid: str, container: str, ids: str) -> CheckpointEntry:
    return CheckpointEntry(uid, container, frozenset(ids.split()), {})


A, B = known("a"), known("b")


def test_the_listed_pod_wins_over_one_bound_earlier() -> None:
    assert identify(1, [listed("b")], [], [A, B]) == Identified(B, "main")


def test_containers_are_served_in_order_past_those_without_a_gpu() -> None:
    pod = known("p", init=1, log=0, main=2)
    listing = [listed("p", log="", main="")]
    assert identify(1, listing, [], [pod]) == Identified(pod, "init")
    assert identify(2, listing, [entry("p", "init", "x")], [pod]) == Identified(pod, "main")


def test_a_stray_pod_that_has_started_is_no_candidate() -> None:
    stray = replace(A, started=True)
    assert identify(1, [listed("a"), listed("b")], [], [stray, B]) == Identified(B, "main")


def test_two_candidates_are_both_named_and_neither_is_chosen() -> None:
    assert identify(1, [listed("a"), listed("b")], [], [A, B]) == Unidentified(
        "it could be any of default/a, default/b"
    )


def test_a_pod_that_asks_for_another_count_is_not_it() -> None:
    assert isinstance(identify(2, [listed("a")], [], [A]), Unidentified)


def test_the_same_name_in_another_namespace_is_another_pod() -> None:
    twin = replace(A, uid="twin", namespace="other")
    assert identify(1, [listed("a")], [], [twin, A]) == Identified(A, "main")


def test_a_recreated_pod_is_served_despite_its_predecessors_entry() -> None:
    old, new = replace(known("a", "old"), started=True, gone=True), known("a", "new")
    found = identify(1, [listed("a")], [entry("old", "main", "x")], [old, new])
    assert found == Identified(new, "main")


def test_a_predecessor_that_is_still_listed_does_not_make_its_successor_a_candidate() -> None:
    # The agent has restarted, so the IDs in the list are all that speaks of the old pod.
    listing, checkpoint = [listed("a", main="x"), listed("b")], [entry("old", "main", "x")]
    assert identify(1, listing, checkpoint, [known("a", "new"), B]) == Identified(B, "main")


def test_a_predecessor_without_a_gpu_gives_way_to_a_sure_candidate() -> None:
    old, new = replace(known("a", "old", main=0), started=True, gone=True), known("a", "new")
    assert identify(1, [listed("a"), listed("b")], [], [old, new, B]) == Identified(B, "main")
    assert identify(1, [listed("a")], [], [old, new, B]) == Identified(new, "main")


def test_a_pod_deleted_during_its_admission_is_recognised() -> None:
    gone = replace(A, gone=True)
    assert identify(1, [listed("a")], [], [gone, B]) == Identified(gone, "main")


def test_rejected_and_finished_pods_that_an_old_kubelet_lists_are_passed_over() -> None:
    rejected = replace(known("rejected"), gone=True)
    finished = replace(known("finished"), gone=True, started=True)
    listing = [listed("rejected"), listed("finished"), listed("a")]
    assert identify(1, listing, [], [rejected, finished, A]) == Identified(A, "main")


def test_a_finished_pod_that_is_still_listed_does_not_make_its_successor_ambiguous() -> None:
    old, new = replace(known("a", "old"), started=True, gone=True), known("a", "new")
    assert identify(1, [listed("a"), listed("b")], [], [old, new, B]) == Identified(B, "main")


@settings(derandomize=True, deadline=None)
@given(st.data(), st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=8))
def test_every_call_of_any_admission_order_is_identified(
    data: st.DataObject, shapes: list[list[int]]
) -> None:
    pods = {
        f"p{n}": known(f"p{n}", **{f"c{c}": count for c, count in enumerate(shape)})
        for n, shape in enumerate(shapes)
    }
    checkpoint: list[CheckpointEntry] = []
    listing: list[ListedPod] = []
    for pod in data.draw(st.permutations(list(pods.values()))):
        init_containers = data.draw(st.integers(0, len(pod.slots) - 1))
        shown = listed(pod.name, **dict.fromkeys(list(pod.slots)[init_containers:], ""))
        listing.append(shown)
        for container, count in pod.slots.items():
            if count:
                assert identify(count, listing, checkpoint, pods.values()) == Identified(
                    pod, container
                )
                ids = " ".join(f"{pod.uid}-{container}-{n}" for n in range(count))
                checkpoint.append(entry(pod.uid, container, ids))
                if container in shown.device_ids:
                    shown.device_ids[container] = checkpoint[-1].device_ids
        pods[pod.uid] = replace(pod, started=data.draw(st.booleans()))
        if data.draw(st.booleans()):
            # Force-deleted and recreated, and the kubelet has yet to hear of it.
            pods[pod.uid] = replace(pods[pod.uid], gone=True)
            pods[f"{pod.uid}-new"] = replace(pod, uid=f"{pod.uid}-new")
