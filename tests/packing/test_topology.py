import pytest
from msgspec.structs import replace

from gpuslice.domain.demand import ContainerDemand, Role, Scope
from gpuslice.domain.inventory import Gpu
from gpuslice.domain.refusal import Cause, Refusal
from tests.support.packing import card, cards_given, node, placer_of, pod, winner


def board(count: int = 8, nvlinks: dict[tuple[int, int], int] | None = None) -> list[Gpu]:
    """Two cards to a PCIe switch and four to a NUMA node."""
    return [
        card(
            at,
            numa_node=at // 4,
            pcie_id=f"pci{at // 2}",
            nvlinks=tuple(
                (f"GPU-{sum(pair) - at}", lanes)
                for pair, lanes in (nvlinks or {}).items()
                if at in pair
            ),
        )
        for at in range(count)
    ]


def free(*cards: int, of: int = 8) -> list[int | tuple[int, int]]:
    return [0 if at in cards else 100 for at in range(of)]


@pytest.mark.parametrize(
    ("idle", "nvlinks", "count", "expected"),
    [
        ((0, 1, 3, 6), {(3, 6): 2}, 2, [3, 6]),
        ((0, 1, 3, 6), {(0, 1): 1, (3, 6): 2}, 2, [3, 6]),
        ((0, 2, 6, 7), {}, 2, [6, 7]),
        ((0, 4, 6), {}, 2, [4, 6]),
        ((0, 1, 2, 4, 5, 6, 7), {}, 4, [4, 5, 6, 7]),
        # These leave the larger group whole.
        ((0, 1, 2, 3, 6, 7), {}, 2, [6, 7]),
        ((0, 1, 2), {}, 1, [2]),
    ],
)
def test_the_best_connected_free_set_is_given(
    idle: tuple[int, ...], nvlinks: dict[tuple[int, int], int], count: int, expected: list[int]
) -> None:
    placer = placer_of(node("a", free(*idle), gpus=board(8, nvlinks)))
    assert cards_given(placer, pod(count=count), "a") == expected


def test_cards_on_an_nvswitch_are_linked() -> None:
    gpus = [replace(gpu, nvswitch_links=12 * (gpu.minor in (1, 5))) for gpu in board()]
    assert cards_given(placer_of(node("a", [0] * 8, gpus=gpus)), pod(count=2), "a") == [1, 5]


def test_a_node_with_too_many_sets_to_try_still_gives_a_connected_one() -> None:
    island = range(1, 64, 8)
    gpus = [replace(gpu, nvswitch_links=6 * (gpu.minor in island)) for gpu in board(64)]
    placer = placer_of(node("a", [0] * 64, gpus=gpus))
    assert cards_given(placer, pod(count=8), "a") == list(island)


def test_of_equal_nodes_the_better_connected_one_wins() -> None:
    placer = placer_of(
        node("a", free(0, 4), gpus=board()),
        node("b", free(0, 2), gpus=board()),
        node("c", free(0, 1), gpus=board()),
        node("d", free(0, 4), gpus=board(8, {(0, 4): 2})),
    )
    for names in ("ab", "abc", "abcd"):
        assert winner(placer, pod(count=2), *names) == names[-1]


@pytest.mark.parametrize(
    ("idle", "scope", "expected"),
    [
        ((0, 2, 4, 5), Scope.PCIE, [4, 5]),
        ((0, 2, 4), Scope.PCIE, None),
        ((0, 2, 4), Scope.NUMA, [0, 2]),
        ((0, 2, 4, 5), Scope.NUMA, [4, 5]),
        ((0, 4), Scope.NUMA, None),
        ((0, 1), Scope.CARD, None),
    ],
)
def test_a_required_scope_outranks_nvlink(
    idle: tuple[int, ...], scope: Scope, expected: list[int] | None
) -> None:
    placer = placer_of(node("a", free(*idle), gpus=board(8, {(0, 4): 4})))
    demand = pod(count=2, scope=scope)
    if expected:
        assert cards_given(placer, demand, "a") == expected
    else:
        assert placer.filter(demand, ["a"]) == ([], {Refusal(Cause.TOPOLOGY): ["a"]})


def test_a_scope_covers_all_of_the_pods_containers() -> None:
    request = pod().containers[0].request
    two = tuple(ContainerDemand(name, Role.APP, request) for name in "xy")
    placer = placer_of(node("a", free(0, 2, 6, 7), gpus=board()))
    assert cards_given(placer, replace(pod(scope=Scope.PCIE), containers=two), "a") == [6, 7]


def test_unknown_topology_satisfies_a_scope_only_for_one_card() -> None:
    placer = placer_of(node("a", [0, 0]))
    assert cards_given(placer, pod(scope=Scope.NUMA), "a") == [0]
    refusal = placer.place(pod(count=2, scope=Scope.NUMA), "a")
    assert "requiredTopologyScope" in str(refusal)
