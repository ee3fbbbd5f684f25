"""The page in a real browser. One test has a cluster, and the rest a board with no observer."""

import re

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from gpuslice.domain.inventory import Excess, Mode
from gpuslice.domain.names import QUOTA_PARENT
from gpuslice.domain.quantity import GI
from gpuslice.kube.objects import Metadata, Pod
from gpuslice.reports.explain.explanation import refused
from gpuslice.sim.cluster import free_port
from gpuslice.ui.board import Board
from gpuslice.ui.views import Cluster, Waiting, waiter_view
from tests.proxy import Fault
from tests.stack import cards
from tests.support.browser import serving
from tests.support.fleet import Fleet, busy_fleet
from tests.support.kinds import ELASTIC, gang, install, set_quota
from tests.support.quotas import queue

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"


@pytest.fixture
def fleet():
    fleet = Fleet()
    shared, sick = cards("b", 16, 16, model="T4")
    excess = Excess(
        pod_uid="red/encoder",
        namespace="red",
        pod="encoder",
        container="main",
        granted_bytes=4 * GI,
        excess_bytes=2 * GI,
    )
    fleet.add_node("a", cards("a", 40, 40))
    fleet.add_node(
        "b",
        [
            replace(shared, unmanaged_bytes=2 * GI, over_grant=(excess,)),
            replace(sick, healthy=False, note="XID 79"),
        ],
    )
    fleet.place("red/trainer", "a", 0, 100, 40, uses=(90, 30))
    fleet.place("blue/chat", "a", 1, 50, 20, uses=(25, 5))
    fleet.place("blue/notebook", "a", 1, 30, 10, uses=(0, 2), idle_seconds=3 * 3600)
    fleet.place("red/encoder", "b", 0, 0, 4)
    fleet.submit("blue/big", 100, 40, reserves="a")
    fleet.add_team("red", 1, 2)
    return fleet


@pytest.fixture
def board(fleet):
    board = Board()
    fleet.post_to(board)
    board.post("cluster", Cluster(name="test"))
    board.post("waiting", Waiting())
    return board


@pytest.fixture
def url(board):
    with serving(board) as address:
        yield address


def card(page, name):
    return page.locator(f'[data-card="{name}"]')


def expect_cards(page, *names):
    expect(page.locator("[data-card]")).to_have_count(len(names))
    for name in names:
        expect(card(page, name)).to_be_visible()


def part(inner, outer):
    return pytest.approx(inner.bounding_box()["width"] / outer.bounding_box()["width"], abs=0.01)


def line_of(*names):
    pods = {it: Pod(metadata=Metadata(namespace="red", name=it)) for it in names}
    entries = [waiter_view("", [pod], refused(it, it)) for it, pod in pods.items()]
    return Waiting(total=len(entries), entries=entries)


def test_it_follows_a_cluster_through_an_outage(page, stack, proxy):
    install(stack.admin, ELASTIC, "ElasticQuota")
    set_quota(stack.admin, "default", 25, 400)
    stack.add_gpu_node("a", 16)
    stack.place("web", "a", 0, core=30, memory_gi=8)
    stack.submit("big", memory="12Gi")
    for name in ("train-0", "train-1"):
        stack.submit(name, memory="6Gi", annotations=gang("train", 2))
    page.goto(stack.start_page(proxy.kubeconfig))

    expect(card(page, "a/gpu-0")).to_contain_text(re.compile("web.*8Gi free"))
    expect(page.locator("#teams")).to_contain_text("0.25 borrowed")
    expect(page.locator("#waiting")).to_contain_text("Node a has no GPU with 12Gi of memory free.")
    expect(page.locator("#waiting")).to_contain_text(re.compile("train.*gang · 2 pods.*1 of 2"))
    expect(page.locator("#idle")).to_contain_text("Cannot read a: no gpuslice-agent pod runs")

    proxy.watches_cut = True
    expect(page.get_by_role("alert")).to_contain_text("Cannot watch")
    proxy.faults.append(Fault("GET", times=10**6, status=503))
    expect(page.get_by_role("alert")).to_contain_text("cluster. The API server answered 503")
    expect(card(page, "a/gpu-0")).to_contain_text("web")
    for name in ("web", "big", "train-0", "train-1"):
        stack.finish(name)
    proxy.faults.clear()
    proxy.watches_cut = False
    expect(page.get_by_role("status")).to_have_text("Live")
    expect(card(page, "a/gpu-0")).to_contain_text("16Gi free")
    expect(page.locator("#waiting")).to_contain_text("No GPU pod waits.")
    assert proxy.writes() == []


def test_use_is_drawn_inside_each_grant(page, url):
    page.goto(url)
    memory, compute = (card(page, "a/gpu-1").locator(it) for it in (".memory", ".compute"))
    chat, notebook = (memory.locator(".slice", has_text=it) for it in ("chat", "notebook"))
    assert (part(chat, memory), part(chat.locator(".used"), chat)) == (0.5, 0.25)
    assert (part(notebook, memory), part(compute.locator(".used").first, compute)) == (0.25, 0.25)
    expect(notebook).to_contain_text("2Gi of 10Gi · idle")
    expect(card(page, "b/gpu-0").locator(".unknown")).to_contain_text("encoder")
    expect(card(page, "b/gpu-0")).to_contain_text("red/encoder uses up to 6Gi on a grant of 4Gi")
    for section, text in {
        ".summary": "74Gi of 112Gi, ≥ 37Gi used",
        "#idle li": "On a/gpu-1, idle for 3 h",
        "#idle": "Not known for 1 slice, which may be busy or idle.Cannot read b",
        "#health": "b/gpu-1unhealthyXID 79",
        "#teams": "min 1 · max 20.25 borrowed",
        "#reservations": "For blue/big, once 3 pods there end",
    }.items():
        expect(page.locator(section)).to_contain_text(text)


def test_teams_are_a_tree_with_their_fair_shares(page, url, board, fleet):
    fleet.add_team("blue", 0, 2, {QUOTA_PARENT: "lab"})
    fleet.quotas.append(queue("lab", -1))
    fleet.post_to(board)
    page.goto(f"{url}?namespace=blue")
    lab, blue = (page.locator("#teams li").nth(it) for it in range(2))
    expect(page.locator("#teams li")).to_have_count(2)
    expect(lab).to_contain_text("lab0.8 of a fair share of 1.8 cardscards: 0.8 · min all · no max")
    assert blue.bounding_box()["x"] > lab.bounding_box()["x"]


def test_every_choice_is_in_the_link(page, url):
    page.goto(url)
    page.get_by_role("link", name="With room").click()
    expect_cards(page, "b/gpu-0")
    page.get_by_label("namespace").select_option("blue")
    expect_cards(page)
    page.get_by_label("namespace").select_option("red")
    expect_cards(page, "b/gpu-0")
    expect(page.locator("#idle")).to_contain_text("None matches.")
    page.get_by_role("searchbox").fill("t4 ENCO")
    expect(page).to_have_url(f"{url}?q=t4+ENCO&namespace=red&show=free")
    card(page, "b/gpu-0").click()
    page.reload()
    expect(page.get_by_role("dialog")).to_contain_text("red/encoderover its grant? of 4Gi")
    expect(page.locator("#search")).to_have_value("t4 ENCO")
    page.go_back()
    expect(page.get_by_role("dialog")).to_be_hidden()

    for query, names in {
        "model=T4&show=unhealthy": ["b/gpu-1"],
        "node=a&show=idle&page=99": ["a/gpu-1"],
        "show=over&page=x": ["b/gpu-0"],
        "q=gpu-a-0&show=constructor": ["a/gpu-0"],
    }.items():
        page.goto(f"{url}?{query}")
        expect_cards(page, *names)
    page.goto(f"{url}?q=nothing&card=gone/gpu-0")
    expect(page.get_by_role("dialog")).to_contain_text("The cluster has no such card.")
    page.get_by_role("button", name="Close").click()
    page.get_by_role("link", name="Clear the search").click()
    expect(page).to_have_url(url)


def test_a_burst_within_its_limit_is_no_fault(page, fleet, board, url):
    fleet.add_node("c", cards("c", 80))
    fleet.place("red/wavy", "c", 0, 0, 10, uses=(5, 25))
    fleet.pods[-1]["metadata"]["annotations"]["gpuslice.io/memory-limit"] = "30Gi"
    fleet.post_to(board)
    page.goto(f"{url}?show=over&card=c/gpu-0")
    expect(page.get_by_role("dialog")).to_contain_text("red/wavybursting25Gi of 10Gi, limit 30Gi")
    expect_cards(page, "b/gpu-0")


def test_nor_is_one_that_has_only_just_begun(page, fleet, board, url):
    owner = {"pod_uid": "red/wavy", "namespace": "red", "pod": "wavy", "container": "main"}
    excess = Excess(**owner, granted_bytes=10 * GI, excess_bytes=15 * GI, within_limit=True)
    (gpu,) = cards("c", 80)
    fleet.add_node("c", [replace(gpu, unmanaged_bytes=15 * GI, over_grant=(excess,))])
    fleet.place("red/wavy", "c", 0, 0, 10)
    fleet.post_to(board)
    page.goto(f"{url}?card=c/gpu-0")
    expect(page.get_by_role("dialog")).to_contain_text("Bursting · Container main of red/wavy")


def test_the_keyboard_reaches_a_card_and_returns(page, url):
    page.goto(url)
    expect(card(page, "a/gpu-0")).to_be_visible()
    page.keyboard.type("/red\n")
    expect(card(page, "a/gpu-0")).to_be_focused()
    page.keyboard.type("jkj\n")
    expect(page.get_by_role("dialog", name="b/gpu-0")).to_be_visible()
    page.keyboard.press("Escape")
    expect(card(page, "b/gpu-0")).to_be_focused()
    expect(page).to_have_url(f"{url}?q=red")


def test_an_update_keeps_focus_scroll_selection_and_what_is_open(page, url, fleet, board):
    fleet.add_node("c", cards("c", *[80] * 16))
    fleet.post_to(board)
    board.post("waiting", line_of("first", "second", "third"))
    page.goto(url)
    page.locator("summary", has_text="second").click()
    card(page, "c/gpu-9").focus()
    card(page, "c/gpu-9").locator(".name b").evaluate("it => getSelection().selectAllChildren(it)")
    before = card(page, "c/gpu-9").bounding_box()
    assert page.evaluate("scrollY") > 0

    fleet.add_node("a0", cards("a0", 80, 80))
    fleet.place("red/new", "c", 9, 10, 10)
    fleet.post_to(board)
    board.post("waiting", line_of("urgent", "third", "second", "first"))
    expect(card(page, "c/gpu-9")).to_contain_text("70Gi free")
    expect(page.locator("details[open] b")).to_have_text(["red/urgent", "red/second", "red/first"])
    expect(card(page, "c/gpu-9")).to_be_focused()
    assert page.evaluate("String(getSelection())") == "gpu-9"
    assert card(page, "c/gpu-9").bounding_box() == pytest.approx(before, abs=1)


def test_names_stay_text_and_odd_cards_are_drawn(page, url, fleet, board):
    sick, mig, unsized = cards(MARKUP, 16, 16, 0)
    odd = [replace(sick, healthy=False, note=MARKUP), replace(mig, mode=Mode.MIG), unsized]
    fleet.add_node(MARKUP, odd)
    fleet.place(f"{MARKUP}/{MARKUP}", MARKUP, 0, 10, 8)
    fleet.post_to(board)
    board.post("waiting", line_of(MARKUP))
    board.post("cluster", Cluster(name=MARKUP, problem=MARKUP))
    page.goto(url)
    page.locator("#health a").first.click()
    for where in ("#cluster", "#alert", "#cards", "#waiting", "#health", "dialog table"):
        expect(page.locator(where)).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(1)
    expect(page.locator("#cards")).to_contain_text(re.compile("MIG instances.*size unknown"))
    assert not re.search("NaN|undefined|Infinity", page.content())


def test_light_and_dark_narrow_and_wide(page, url):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return max(map(int, re.findall(r"\d+", colour))) < 128

    page.goto(url)
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.locator("#theme").click()
    page.reload()
    expect(card(page, "a/gpu-0")).to_be_visible()
    assert not is_dark()
    for width in (320, 700, 1100):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_it_outlasts_its_server_behind_a_password(page, board):
    port, password = free_port(), "a-long-enough-password"
    with serving(board, port, password.encode()) as url:
        page.goto(url.replace("//", f"//anyone:{password}@"))
        page.get_by_role("link", name="With room").click()
        expect_cards(page, "b/gpu-0")
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach gpuslice ui.")
    Fleet().post_to(board)
    with serving(board, port, password.encode()):
        expect(page.locator("#cards")).to_contain_text("No node reports a GPU.")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_it_says_when_its_token_is_of_an_earlier_run(tab, board):
    with serving(board, port := free_port()) as url:
        tab.goto(url)
        expect(card(tab, "a/gpu-0")).to_be_visible()
    with serving(board, port):
        expect(tab.get_by_role("alert")).to_contain_text("Open the new address")
        tab.goto("about:blank")


def test_a_large_cluster_is_a_map_and_pages(page, url, board):
    busy_fleet(128).post_to(board)
    page.goto(url)
    expect(page.locator("#cards-title")).to_have_text("Cards 1,024")
    drawn = "paths => paths.map(it => it.getAttribute('d')).join('').split('z').length - 1"
    assert page.locator(".cells path").evaluate_all(drawn) == 1_024
    expect(page.locator("[data-card]")).to_have_count(64)
    page.keyboard.press("]")
    expect(page).to_have_url(f"{url}?page=2")
    expect(page.locator(".node h3").first).to_have_text("a100-0034")
    page.get_by_role("img", name="The L4 cards").click(position={"x": 1, "y": 1})
    expect(page.get_by_role("dialog", name="l4-0003/gpu-0")).to_be_visible()
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Show all 6").click()
    expect(page.locator("#teams li")).to_have_count(6)
    page.get_by_role("searchbox").fill("l4-0127")
    expect_cards(page, *(f"l4-0127/gpu-{minor}" for minor in range(8)))


def test_a_namespace_and_a_state_must_hold_of_the_same_slice(page, url, fleet, board):
    fleet.place("red/busy", "a", 1, 10, 4, uses=(9, 1))
    fleet.post_to(board)
    page.goto(f"{url}?namespace=red")
    expect(page.get_by_role("link", name="Idle 0")).to_be_visible()
    for query, names in {
        "namespace=red&show=idle": [],
        "q=busy&show=idle": [],
        "namespace=blue&show=idle": ["a/gpu-1"],
        "namespace=blue&show=over": [],
    }.items():
        page.goto(f"{url}?{query}")
        expect(page.locator("#cards-title")).to_have_text(f"Cards {len(names)} of 4")
        expect_cards(page, *names)


def test_a_restarted_server_shows_nothing_of_the_last_and_silence_is_not_live(page, board):
    with serving(board, port := free_port(), b"a-long-enough-password") as url:
        board.confirm()
        page.goto(url.replace("//", "//anyone:a-long-enough-password@"))
        expect(page.get_by_role("status")).to_have_text("Live")
        board.confirm(seconds_ago=3 * 86_400)
        then = page.evaluate("new Date(Date.now() - 3 * 86_400_000).getDate()")
        expect(page.get_by_role("alert")).to_contain_text(re.compile(f"is from .*\\b{then},"))
        expect(page.get_by_role("status")).to_have_text("Offline")
    (hung := Board()).post("cluster", Cluster(name="another"))
    with serving(hung, port, b"a-long-enough-password"):
        expect(page.locator("#cluster")).to_have_text("another")
        assert page.get_by_role("status").inner_text() == "Connecting"
        assert page.locator("main").inner_text() == "Reading the cluster…"


def test_it_says_when_the_password_has_changed(tab, board):
    with serving(board, port := free_port(), b"a-long-enough-password") as url:
        tab.goto(url.replace("//", "//anyone:a-long-enough-password@"))
        expect(card(tab, "a/gpu-0")).to_be_visible()
    with serving(board, port, b"another-long-password"):
        expect(tab.get_by_role("alert")).to_contain_text("Its password has changed.")
        tab.goto("about:blank")
