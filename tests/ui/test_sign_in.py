"""Who is shown what, as a real API server judges it for the chart's own account."""

from types import SimpleNamespace

import httpx
import pytest
import yaml

from gpuslice.domain.errors import UserError
from gpuslice.kube.api import connect
from gpuslice.kube.reviews import user_of
from gpuslice.runtime.address import Address
from gpuslice.ui.access import Access
from gpuslice.ui.app import page_app
from gpuslice.ui.board import Board
from gpuslice.ui.observer import Observer
from gpuslice.ui.people import sessions
from gpuslice.ui.people.door import COOKIE, OWN_PAGE_HEADER, Door
from gpuslice.ui.people.rights import TRUST_SECONDS, Rights
from gpuslice.ui.people.sessions import Sessions, token_in
from gpuslice.ui.people.signed_in import AsEachPerson
from tests.accounts import credentials
from tests.install.chart import containers_of, render
from tests.proxy import Fault
from tests.ui.people import PODS_ONLY, account, grant, install_reports

OWN_PAGE = {OWN_PAGE_HEADER: "1"}
ROUTES = ("/news", "/news?namespace=gate-red", "/explain?pod=gate-red/secret")


@pytest.fixture
async def page(stack, proxy):
    """The page's server, with a clock that stands still. The cluster's board holds a secret."""
    install_reports(stack.admin)
    for namespace, pod in (("gate-blue", "mine"), ("gate-red", "secret")):
        stack.add_namespace(namespace)
        stack.submit_to(namespace, pod, gpu=10)
    clock, board = SimpleNamespace(now=0.0), Board()
    board.post("usage", "gate-red/secret")
    async with connect(credentials(stack.plane, "page", None, proxy.kubeconfig), retries=0) as api:
        rights = Rights(api, lambda: clock.now)
        door = Door(rights, Sessions(lambda: clock.now))
        viewers = AsEachPerson(api, door, rights, Observer(api, board, ""), board, "")
        app = page_app(viewers, Access(Address("", 8470), sign_in=True), door)
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="https://gpus.example") as web:
            yield SimpleNamespace(web=web, clock=clock)


async def viewer(web, route="/news", **request):
    answer = await web.get(route, **request)
    return answer.json()["viewer"]["value"] if answer.is_success else answer.status_code


async def test_only_a_token_that_the_cluster_knows_lets_anybody_in(page, stack, proxy):
    web, token = page.web, account(stack.admin, "ann")
    for route in ("/", "/main.js", "/healthz", "/readyz"):
        assert (await web.get(route)).status_code == 200
    named = dict.fromkeys(("X-Forwarded-User", "X-Remote-User", "Impersonate-User"), "admin")
    for headers in (
        {},
        named,
        {"Cookie": f"{COOKIE}={token}"},
        {"Authorization": f"Bearer {token[:-8]}"},
        {"Authorization": f"Bearer {'x' * 20_000}"},
        {"Authorization": b"Bearer \xe9"},
    ):
        for route in (*ROUTES, f"/news?token={token}"):
            assert (await web.get(route, headers=headers)).status_code == 401
    assert len(proxy.writes("tokenreviews")) == 2

    assert (await web.post("/session", content=token)).status_code == 403
    assert "access-control-allow-origin" not in (await web.options("/session")).headers
    refused = await web.post("/session", content=token[:-1], headers=OWN_PAGE)
    assert (refused.status_code, list(web.cookies)) == (401, [])
    cookie = (await web.post("/session", content=token, headers=OWN_PAGE)).headers["set-cookie"]
    assert {"HttpOnly", "Secure", "SameSite=strict"} <= set(cookie.split("; "))
    assert token not in cookie
    assert (await viewer(web))["name"] == "system:serviceaccount:default:ann"

    copy = {"Cookie": cookie.partition(";")[0]}
    assert (await web.delete("/session")).status_code == 403
    assert (await viewer(web, headers=copy))["canSignOut"]
    await web.delete("/session", headers=OWN_PAGE)
    assert await viewer(web) == await viewer(web, headers=copy) == 401

    for header, value in (
        ("Authorization", f"Bearer {token}"),
        ("X-Forwarded-Access-Token", token),
    ):
        behind_a_proxy = await viewer(web, headers=named | {header: value})
        assert (behind_a_proxy["name"][-4:], behind_a_proxy["canSignOut"]) == (":ann", False)


async def test_rights_decide_what_is_shown_and_soon_cease_to(page, stack, proxy, monkeypatch):
    web, clock, admin = page.web, page.clock, stack.admin
    token = account(admin, "bo")
    grant(admin, "bo", "gate-blue")
    await web.post("/session", content=token, headers=OWN_PAGE)
    news = (await web.get("/news")).json()
    assert news["viewer"]["value"]["namespaces"] == ["gate-blue"]
    assert [it["pods"] for it in news["waiting"]["value"]["entries"]] == [["gate-blue/mine"]]
    reviews = len(proxy.writes())
    assert await viewer(web) == news["viewer"]["value"] and len(proxy.writes()) == reviews
    for route in (*ROUTES, "/news?namespace=../pods", "/explain?pod=/secret", "/explain"):
        answer = await web.get(route)
        assert (answer.status_code, "secret" in answer.text) == (200, False)
    assert "you need the role view" in (await viewer(web, ROUTES[1]))["refusal"]

    own = yaml.safe_load(stack.plane.kubeconfig.read_text())["users"][0]["user"]["token"]
    whole = (await web.get("/news", headers={"Authorization": f"Bearer {own}"})).json()
    assert (whole["viewer"]["value"]["namespace"], whole["usage"]["value"]) == (
        "",
        "gate-red/secret",
    )

    clock.now += TRUST_SECONDS
    proxy.faults.append(Fault("reviews", status=500))
    assert await viewer(web) == 503

    async def later():
        clock.now += TRUST_SECONDS
        return await web.get("/news?namespace=gate-blue")

    grant(admin, "bo", "gate-blue", ["gpuslice-view"])
    assert "mine" not in (await later()).text
    grant(admin, "bo", "gate-blue", ["gpuslice-view", PODS_ONLY])
    news = (await later()).json()
    assert news["waiting"]["value"]["total"] == 1
    assert "you may not read" in news["evictions"]["value"]["problem"]

    # The API server itself trusts a revoked token for 10 s more, which is too long to wait.
    monkeypatch.setattr("gpuslice.ui.people.rights.user_of", lambda api, it: user_of(api, it[:-8]))
    assert (await later()).json() == {"refusal": "your token has expired, or was revoked"}


def test_sessions_end_and_one_user_cannot_push_out_the_others():
    clock = SimpleNamespace(now=0.0)
    kept = Sessions(lambda: clock.now)
    first, keys = kept.open("ann", "hers"), []
    for _ in range(sessions.MOST_SESSIONS + 1):
        clock.now += 1
        keys.append(kept.open("bo", "his"))
    assert [it for it in keys if kept.token_of(it)] == keys[-sessions.MOST_OF_ONE_USER :]
    assert kept.token_of(first) == "hers"
    clock.now = sessions.SESSION_SECONDS
    assert (kept.token_of(first), kept.token_of(keys[-1])) == ("", "his")


@pytest.mark.parametrize(
    "pasted",
    [
        "ey.J-_9\r\n",
        "\ufeffey.J-_9",
        "ey.J\n-_9",
        "\u00a0Bearer ey.J-_9",
        "Authorization: Bearer ey.J-_9",
        '    token: "ey.J-_9"',
    ],
)
def test_a_token_as_people_paste_it(pasted):
    assert token_in(pasted) == "ey.J-_9"


@pytest.mark.parametrize(
    ("pasted", "why"),
    [(" ", "empty"), ("x" * 20_000, "at most"), ('{"status": {}}', "JSON"), ("ey…", "no token")],
    ids=range(4),
)
def test_what_is_no_token_is_named(pasted, why):
    with pytest.raises(UserError, match=why):
        token_in(pasted)


def test_the_charts_page_only_reads_and_always_has_tls():
    assert ("Deployment", "gpuslice-page") not in render()
    objects = render("page.enabled=true")
    flags = containers_of(objects["Deployment", "gpuslice-page"])[0]["args"]
    assert "--sign-in" in flags and "--plain-http" not in flags
    assert Access(Address("", 8470), sign_in=True).makes_certificate
    rules = objects["ClusterRole", "gpuslice-page"]["rules"]
    writes = (it for it in rules if set(it["verbs"]) - {"get", "list", "watch"})
    assert [it["resources"] for it in writes] == [["tokenreviews"], ["subjectaccessreviews"]]
    for rule in rules:
        assert not {"secrets", "*"} & set(rule["resources"])
        assert "configmaps" not in rule["resources"] or rule["resourceNames"]
