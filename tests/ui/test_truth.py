"""The page calls nothing free, idle or within its grant that may not be."""

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from gpuslice.domain.quantity import GI
from gpuslice.ui.board import Board
from gpuslice.ui.views import Cluster
from tests.stack import cards
from tests.support.browser import serving
from tests.support.fleet import Fleet


def test_what_is_closed_unknown_or_over_is_shown_so(page):
    fleet, board = Fleet(), Board()
    fleet.add_node("a", cards("a", 16, model="Busy"))
    fleet.add_node("b", cards("b", 16, model="Unread"))
    fleet.add_node("c", [replace(cards("c", 80, model="Taken")[0], unmanaged_bytes=80 * GI)])
    for number in range(8):
        fleet.add_node(f"lost-{number}", cards(f"lost-{number}", *[80] * 8, model="Lost"))
        taint = {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}
        fleet.nodes[-1]["spec"] = {"taints": [taint]}
    fleet.place("red/greedy", "a", 0, 10, 4, uses=(75, 1))
    fleet.place("red/unread", "b", 0, 50, 8)
    fleet.post_to(board)
    board.post("cluster", Cluster(name="test"))
    with serving(board) as url:
        page.goto(url)
        expect(page.locator("#health")).to_contain_text("The node is unreachable")
        expect(page.locator('[data-card="lost-0/gpu-0"] .room')).to_have_text("Closed")
        for model, kind in (("Lost", "closed"), ("Taken", "level4")):
            cells = page.get_by_role("img", name=f"The {model} cards").locator("path")
            expect(cells).to_have_class([kind])
        expect(page.locator(".tile", has_text="Largest free slice")).to_contain_text("12Gi")

        card = page.locator('[data-card="a/gpu-0"]')
        expect(card).to_contain_text("red/greedy uses 75% of the compute on a grant of 10%")
        bar, over = (card.locator(it).bounding_box() for it in (".compute", ".compute .over"))
        assert over["width"] / bar["width"] == pytest.approx(0.75, abs=0.02)

        idle = page.locator(".tile", has_text="Idle slices")
        expect(idle).to_contain_text("unknown for 1 slice")
        expect(page.locator("#idle")).not_to_contain_text("No slice is idle")
        fleet.place("red/asleep", "a", 0, 10, 2, uses=(0, 1), idle_seconds=5_000)
        fleet.post_to(board)
        expect(idle).to_contain_text("≥ 1holding ≥ 2Gi")
