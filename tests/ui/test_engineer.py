"""An engineer with the role edit in one namespace, in a browser, under the real scheduler."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import yaml
from playwright.sync_api import Error, expect

from gpuslice.domain import names
from gpuslice.kube.history import NAME as HISTORY
from gpuslice.sim.cluster import Admin, free_port
from gpuslice.sim.installation import is_ready
from tests.accounts import credentials
from tests.install.chart import containers_of, render
from tests.stack import pod_manifest
from tests.support import kinds
from tests.support.cluster import NAMESPACES
from tests.support.wait import eventually
from tests.ui.people import account, grant, install_reports

OWN = f"{NAMESPACES}/speech"


def start_the_charts_page(stack):
    deployment = render("page.enabled=true")["Deployment", "gpuslice-page"]
    command, _, *flags = containers_of(deployment)[0]["args"]
    listen = f"--listen=127.0.0.1:{(port := free_port())}"
    return port, stack.start(command, listen, *flags, kubeconfig=credentials(stack.plane, "page"))


def evict_yesterday(stack):
    """Team ads takes back the room that speech had borrowed. Only the record's time is made up."""

    def node_of(key):
        stack.reap()
        return stack.admin.get("{}/{}/pods/{}".format(NAMESPACES, *key.split("/")))["spec"][
            "nodeName"
        ]

    stack.submit_to("speech", "serve", gpu=5)
    stack.submit_to("speech", "finetune", gpu=95)
    eventually(lambda: node_of("speech/serve") and node_of("speech/finetune"), 60)
    stack.submit_to("ads", "secret-ranker", gpu=75)
    eventually(lambda: node_of("ads/secret-ranker"), 60)
    path = f"{OWN}/configmaps/{HISTORY}"
    ((key, record),) = eventually(lambda: stack.admin.get(path)["data"]).items()
    time = (datetime.now(UTC) - timedelta(days=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
    stack.admin.patch(path, {"data": {key: json.dumps(json.loads(record) | {"time": time})}})
    return time


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def test_an_engineer_learns_why_follows_the_advice_and_sees_no_other_pod(browser, stack):
    admin, plane = stack.admin, stack.plane
    install_reports(admin)
    kinds.install(admin, kinds.ELASTIC, "ElasticQuota")
    for team, least in (("ads", 75), ("speech", 25)):
        stack.add_namespace(team)
        kinds.set_quota(admin, team, least, 100)
    token = account(admin, "engineer")
    grant(admin, "engineer", "speech")
    stack.add_gpu_node("n", 80)
    port, server = start_the_charts_page(stack)
    stack.start("reporter")
    stack.start_scheduling()
    yesterday = evict_yesterday(stack)
    stack.submit_to("ads", "secret-waiter", gpu=200)
    config = yaml.safe_load((laptop := plane.kubeconfig_for(token)).read_text())
    config["contexts"][0]["context"]["namespace"] = "speech"
    laptop.write_text(yaml.safe_dump(config))
    laptop_url = stack.start_page(laptop)
    server.wait_until(lambda: is_ready(port, tls=True))
    engineer = Admin(plane.port, plane.ca_file, token)
    engineer.create(f"{OWN}/pods", pod_manifest("train", memory="40Gi"))

    with browser.new_page(ignore_https_errors=True) as page:
        heard, faults = [], []

        def note(request):
            with suppress(Error):  # The browser keeps no body from before a reload.
                heard.append(request.url + request.response().text())

        page.on("requestfinished", note)
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(f"https://127.0.0.1:{port}/")
        sign_in(page, "not-a-token")
        expect(page.locator("#refusal")).to_contain_text("does not know this token")
        sign_in(page, token)

        expect(page.get_by_role("heading", name="Namespace speech")).to_be_visible()
        waiting = page.locator("#waiting")
        expect(waiting).to_contain_text(re.compile("train.* in line.*no GPU with 40Gi.*fit now"))
        expect(page.locator("#teams")).to_contain_text("speech")
        expect(page.locator("#offers")).to_contain_text("up to 16Gi")
        eviction = page.locator("#evictions li")
        expect(eviction).to_contain_text(re.compile("finetune.*a pod in namespace ads of team ads"))
        expect(eviction.locator("time")).to_have_attribute("datetime", yesterday)

        page.goto(laptop_url)
        expect(waiting).to_contain_text("would fit now")
        expect(eviction).to_contain_text("finetune")
        page.goto(f"{laptop_url}?namespace=ads")
        expect(page.locator("main")).to_contain_text("nor the pods of namespace ads")
        page.goto(f"https://127.0.0.1:{port}/?namespace=ads")
        expect(page.locator("main")).to_contain_text("You need the role view")
        page.get_by_role("link", name="speech").click()

        expect(waiting).to_contain_text("would fit now")
        advised = re.search(rf"would fit now: {names.GPU_MEMORY}: (\w+)", waiting.inner_text())[1]
        engineer.delete(f"{OWN}/pods/train")
        engineer.create(f"{OWN}/pods", pod_manifest("train", memory=advised))
        expect(page.locator("#running")).to_contain_text(re.compile(f"train.*of {advised}"))
        expect(waiting).to_contain_text("No GPU pod of yours waits.")
        expect(page.locator('[data-card="n/gpu-0"]')).to_contain_text("other namespaces")

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert "train" not in page.content()
        said = "".join(heard)
        assert "explain?pod=speech" in said and "finetune" in said
        assert "secret-" not in said and token not in said

        sign_in(page, yaml.safe_load(plane.kubeconfig.read_text())["users"][0]["user"]["token"])
        page.get_by_role("link", name="gpuslice").click()
        expect(page.locator('[data-card="n/gpu-0"]')).to_contain_text("secret-ranker")
        expect(eviction).to_contain_text("for pod ads/secret-ranker")
        expect(waiting).to_contain_text(re.compile("ads/secret-waiterfirst in line.*Why"))
        assert "may not" not in page.content()
    assert faults == []
    assert token not in server.output() and "cannot watch" not in server.output()
