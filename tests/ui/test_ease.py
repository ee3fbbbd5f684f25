"""Finding a pod and finding one's way back, with a mouse, a keyboard or a phone."""

import re

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from gpuslice.kube.objects import Metadata, Pod
from gpuslice.reports.explain.explanation import refused
from gpuslice.reports.own.waits import RecentWait
from gpuslice.ui.board import Board
from gpuslice.ui.views import Cluster, Waiting, waiter_view
from tests.stack import cards
from tests.support.browser import serving
from tests.support.fleet import Fleet

CLOUD_NODE = "gke-research-us-central1-a100-pool-highmem-7f3a9c1e-x2kq.c.project.internal"
# Whether any part of a name is drawn on two lines.
BREAKS_A_WORD = """(root) => {
  const texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const range = new Range();
  while (texts.nextNode()) {
    for (const { index, 0: word } of texts.currentNode.data.matchAll(/\\w+/g)) {
      range.setStart(texts.currentNode, index);
      range.setEnd(texts.currentNode, index + word.length);
      if (new Set([...range.getClientRects()].map((it) => it.top)).size > 1) return word;
    }
  }
}"""


def row(name, told=None, **details):
    pod = Pod(metadata=Metadata(namespace="red", name=name))
    return replace(waiter_view("", [pod], told and refused(name, told)), **details)


@pytest.fixture(scope="module")
def url():
    fleet, board = Fleet(), Board()
    fleet.add_node("a", cards("a", 80, 80))
    fleet.add_node(CLOUD_NODE, cards(CLOUD_NODE, 80))
    for number in range(1, 7):
        fleet.add_node(f"n{number}", cards(f"n{number}", *[80] * 8))
    fleet.place("speech/asr-1", "a", 0, 0, 1, uses=(3, 0.5))
    fleet.place("speech/asr-10", "a", 1, 10, 1)
    fleet.place("speech/leaving", "a", 1, 10, 30)
    fleet.pods[-1]["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    for suffix in ("x2kq9", "b7wtz"):
        fleet.place(f"personalization/recommender-5d9c7b8f64-{suffix}", CLOUD_NODE, 0, 10, 10)
    fleet.add_team("speech", 0, 0)
    fleet.add_team("odd", 2, "lots")
    fleet.post_to(board)
    board.post("cluster", Cluster(name="test"))
    lately = RecentWait(size="1 card", pods=7, median_seconds=90, p90_seconds=600)
    entries = [row("gated", "has a gate", gated=True), row("first", "is large", recent_wait=lately)]
    board.post("waiting", Waiting(total=9, entries=[*entries, row("far", on_demand=True)]))

    async def explain(namespace, name):
        return row(name, f"{name} was asked about")

    with serving(board, explain=explain) as address:
        yield address


def card(page, name):
    return page.locator(f'[data-card="{name}"]')


def test_a_pod_is_found_by_name_however_small_or_alike(page, url):
    page.goto(f"{url}?q=asr-1")
    expect(page.locator(".remark.found")).to_contain_text(["speech/asr-1 · ", "speech/asr-10 · "])
    expect(card(page, "a/gpu-1").locator(".slice").first).to_have_css("opacity", "1")
    card(page, "a/gpu-0").click()
    expect(page.get_by_role("dialog")).to_contain_text("3%, none reserved")
    page.get_by_role("link", name="speech/asr-1", exact=True).click()
    expect(page).to_have_url(f"{url}?pod=speech/asr-1")
    expect(page.locator("[data-card]")).to_have_count(1)

    page.goto(url)
    for suffix in ("-x2kq9", "-b7wtz"):
        end = page.get_by_text(suffix, exact=True).bounding_box()
        piece = page.locator(".memory .slice", has_text=suffix).bounding_box()
        assert end["width"] > 20 and end["x"] + end["width"] <= piece["x"] + piece["width"]
    expect(card(page, "a/gpu-1")).to_contain_text("30Gi · terminating")
    expect(page.locator(".tile", has_text="Largest")).to_contain_text("100% of the compute, on n1/")
    expect(page.locator("#teams")).to_contain_text(re.compile("odd.*lots.*speech.*over its max"))


def test_the_line_has_places_and_any_pod_in_it_is_explained_when_asked(page, url):
    page.goto(url)
    places = ["not in line", "first in line", "number 2 in line"]
    expect(page.locator("#waiting summary .tag")).to_have_text(places)
    expect(page.locator("#waiting")).to_contain_text("half waited at most 2 min, and nine in ten")
    page.get_by_text("Open it to see why it waits.").click()
    expect(page.locator("#waiting")).to_contain_text("Far was asked about.")
    page.get_by_role("searchbox").fill("first")
    expect(page.locator("#cards")).to_contain_text("It is on no card. See 1 waiting pod.")
    page.goto(f"{url}?pod=red/unlisted")
    expect(page.locator("#waiting")).to_contain_text("Unlisted was asked about.")


def test_back_undoes_one_search_and_nothing_jumps(page, url):
    page.goto(url)
    page.get_by_role("link", name="With room").click()
    for typed in ("as", "asr"):
        page.get_by_role("searchbox").fill(typed)
        expect(page).to_have_url(f"{url}?q={typed}&show=free")
    page.go_back()
    expect(page).to_have_url(f"{url}?show=free")
    expect(page.get_by_role("searchbox")).to_have_value("")

    page.get_by_role("searchbox").blur()
    card(page, "n4/gpu-3").scroll_into_view_if_needed()
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    before = card(page, "n4/gpu-3").bounding_box()["y"]
    page.reload()
    there = f"""Math.abs(document.querySelector('[data-card="n4/gpu-3"]')
      ?.getBoundingClientRect().top - {before}) < 2"""
    page.wait_for_function(f"() => {there}")
    page.keyboard.press("j")
    expect(page.locator("a.card:focus")).to_be_in_viewport()
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    assert page.evaluate(there)


def test_the_open_card_stays_until_it_is_closed(page, url):
    page.goto(url)
    dialog = page.get_by_role("dialog")
    card(page, "a/gpu-0").locator(".name").dblclick()
    dialog.locator("code").hover()
    page.mouse.down(), page.mouse.move(5, 400), page.mouse.up()
    page.mouse.wheel(0, 500)
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done, 100)))")
    assert (dialog.is_visible(), page.evaluate("scrollY")) == (True, 0)
    page.mouse.click(5, 400)
    expect(page).to_have_url(url)


def test_long_names_fit_a_phone_and_break_between_their_words(page, url):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(f"{url}?node={CLOUD_NODE}&card={CLOUD_NODE}/gpu-0")
    expect(page.get_by_role("dialog")).to_contain_text("of 10Gi")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    chip = page.locator(".chip.exact").bounding_box()
    assert chip["x"] + chip["width"] <= 340
    assert page.locator("body").evaluate(BREAKS_A_WORD) is None
