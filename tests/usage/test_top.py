"""`gpuslice top`. kube-apiserver does not proxy to loopback, so a stand-in serves the agents."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import yaml

from gpuslice.domain.quantity import GI
from gpuslice.kube import agents
from gpuslice.kube.devices import device_manifest
from gpuslice.kube.metrics_access import REFUSAL, TOKEN_HEADER
from tests.build import decode
from tests.install.chart import render
from tests.support.cluster import DEVICES, NODES, PODS
from tests.support.metered import MeteredNode, asking, bound_pod, inventory_of

TOKEN = "/api/v1/namespaces/gpuslice/serviceaccounts/gpuslice-metrics/token"
NOW = "2026-01-01T00:00:00Z"
LABELS = {"app.kubernetes.io/name": "gpuslice", "app.kubernetes.io/component": "agent"}
NOTEBOOK = bound_pod("lab/notebook", "a", 100, 80, init=[asking("fetch", 10, 8)])
CHAT = bound_pod("ml/chat", "a", 30, 20, card=1)
PAUSED = bound_pod("ml/paused", "a", 20, 8, card=1)
FAR = bound_pod("ml/far", "b", 50, 20)


def agent_pod(node, namespace="gpuslice"):
    name = f"agent-{node}"
    return {
        "metadata": {
            "name": name,
            "namespace": namespace,
            "uid": namespace + name,
            "labels": LABELS,
        },
        "spec": {"nodeName": node, "containers": [{"name": "agent", "image": "gpuslice"}]},
        "status": {"phase": "Running"},
    }


def proxied(node):
    return f"/api/v1/namespaces/gpuslice/pods/agent-{node}/proxy/metrics"


@pytest.fixture
def served(monkeypatch, tmp_path):
    """By path, what the API server lists or answers. Node b's agent is down."""
    node = MeteredNode("a")
    for minute in range(131):
        node.read(60 * minute, (NOTEBOOK, 0, 70), (CHAT, 25, 12), (PAUSED, minute < 125, 2))
    answers = {
        NODES: [{"metadata": {"name": name}} for name in "ab"],
        DEVICES: [device_manifest(name, name, inventory_of(name), NOW) for name in "ab"],
        "/api/v1/pods": [NOTEBOOK, CHAT, PAUSED, FAR, agent_pod("a"), agent_pod("b")],
        TOKEN: (201, '{"status": {"token": "made"}}'),
        proxied("a"): (200, node.text()),
        proxied("b"): (503, "connection refused"),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers.get(self.path.partition("?")[0], (404, ""))
            if self.path == proxied("a") and self.headers[TOKEN_HEADER] != "made":
                answer = 403, REFUSAL
            if isinstance(answer, list):
                answer = 200, json.dumps({"metadata": {}, "items": answer})
            self.send_response(answer[0])
            self.end_headers()
            self.wfile.write(answer[1].encode())

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET()

        def log_message(self, *_):
            """Standard error is the command's."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        config = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it"}}],
            "clusters": [
                {"name": "it", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}
            ],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setenv("COLUMNS", "100")
        yield answers
        server.shutdown()


def rows(result):
    assert result.code == 0, result.err
    return [" ".join(line.split()) for line in result.out.partition("\n\n")[0].splitlines()[1:]]


def test_granted_stands_beside_used_and_an_unread_node_is_unknown(gpuslice, served):
    result = gpuslice("top")

    assert rows(result) == [
        "lab/notebook 1.00 100% 0% 80Gi 70Gi 2h10m",
        "ml/far 0.50 50% ? 20Gi ? ?",
        "ml/chat 0.30 30% 25% 20Gi 12Gi -",
        "ml/paused 0.20 20% 0% 8Gi 2Gi -",
    ]
    assert "Granted 2.00 GPUs in 4 slices Idle at least 1.00 GPUs in 1 slice" in result.said
    assert "cannot read b: the API server answered 503: connection refused" in result.said


def test_a_limit_stands_beside_the_request(gpuslice, served):
    annotations = CHAT["metadata"]["annotations"] | {"gpuslice.io/memory-limit": "50%"}
    served["/api/v1/pods"][1] = CHAT | {"metadata": CHAT["metadata"] | {"annotations": annotations}}
    assert rows(gpuslice("top"))[2:] == [
        "ml/chat 0.30 30% 25% 20Gi 40Gi 12Gi -",
        "ml/paused 0.20 20% 0% 8Gi - 2Gi -",
    ]
    assert "28Gi 48Gi 14Gi" in rows(gpuslice("top", "--by=card", "a"))[1]


def test_rows_are_added_up_and_narrowed(gpuslice, served):
    assert rows(gpuslice("top", "--by=namespace"))[1] == "ml 1.00 100% 25%+? 48Gi 14Gi+? ?"
    assert rows(gpuslice("top", "--by=card", "a"))[1:] == ["a/gpu-1 0.50 50% 25% 28Gi 14Gi -"]
    assert rows(gpuslice("top", "--by=node"))[0] == "a 1.50 150% 25% 108Gi 84Gi 1 of 3"
    assert [row.split()[0] for row in rows(gpuslice("top", "--idle"))] == ["lab/notebook"]
    briefly = gpuslice("top", "--idle", "--idle-after=5m", "-n", "ml")
    assert rows(briefly) == ["ml/paused 0.20 20% 0% 8Gi 2Gi 6m"]
    assert "cannot read b" in briefly.out
    assert "cannot read" not in gpuslice("top", "-n", "lab").out
    assert gpuslice("top", "-n", "nobody").said == "No slice was found."


def test_json_and_yaml_say_null_for_unknown(gpuslice, served):
    report = json.loads(gpuslice("top", "-o", "json").out)

    assert report == yaml.safe_load(gpuslice("top", "-o", "yaml").out)
    assert [(it["pod"], it["usedMemoryBytes"], it["idle"]) for it in report["slices"]] == [
        ("notebook", 70 * GI, True),
        ("chat", 12 * GI, False),
        ("far", None, None),
        ("paused", 2 * GI, False),
    ]
    assert [node["name"] for node in report["unreadNodes"]] == ["b"]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ((403, "{}"), "you may not get pods/proxy in namespace gpuslice"),
        ((200, "<html>"), "none of gpuslice's metrics"),
        ((200, "gpuslice_container_idle_seconds 9999"), "malformed"),
        ((200, 'gpuslice_agent_metering{node="b"} 0'), "no recent reading"),
        ((500, "\x1b[2J"), r"\x1b[2J"),
    ],
)
def test_an_agent_that_cannot_be_believed_is_named(gpuslice, served, answer, reason):
    served[proxied("b")] = answer
    result = gpuslice("top", "b")
    assert rows(result) == ["ml/far 0.50 50% ? 20Gi ? ?"]
    assert reason in result.said


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ((403, "{}"), "you may not create serviceaccounts/token for gpuslice-metrics in namespace"),
        ((404, "gone"), "its agent needs a token of gpuslice/gpuslice-metrics, but"),
        ((201, "<html>"), "its agent needs a token"),
        ((201, '{"status": {"token": "old"}}'), "its agent refuses the token"),
    ],
)
def test_no_token_matters_only_to_an_agent_that_asks_for_one(gpuslice, served, answer, reason):
    (node := MeteredNode("b")).read(0, (FAR, 5, 3))
    served |= {TOKEN: answer, proxied("b"): (200, node.text())}
    result = gpuslice("top")
    assert f"cannot read a: {reason}" in result.said
    assert "ml/far 0.50 50% 5% 20Gi 3Gi -" in rows(result)


def test_memory_that_no_process_accounts_for_is_shown_by_card(gpuslice, served):
    (node := MeteredNode("b")).read(0, (FAR, 5, 3), untraced_bytes=9 * GI)
    served[proxied("b")] = 200, node.text()
    assert "Untraced 9Gi on b/gpu-0 and 9Gi on b/gpu-1, which no" in gpuslice("top").said
    assert "Untraced 9Gi on b/gpu-0, which no" in gpuslice("top", "-n", "ml").said
    assert "Untraced" not in gpuslice("top", "a").said


def test_an_agent_that_sees_no_processes_makes_nothing_idle(gpuslice, served):
    node = MeteredNode("b")
    for minute in range(30):
        node.read(60 * minute, (FAR, 0, 0), unseen={7: node.inventory.gpus[0].capacity})
    served[proxied("b")] = 200, node.text()
    assert rows(gpuslice("top", "b")) == ["ml/far 0.50 50% ? 20Gi ? ?"]


def test_a_node_with_no_agent_or_two_is_unknown(gpuslice, served):
    served["/api/v1/pods"][-1] = agent_pod("a", "lab")
    said = gpuslice("top").said
    assert "cannot read a: pods in gpuslice and lab both claim to be its agent" in said
    assert "cannot read b: no gpuslice-agent pod runs there" in said


def test_bad_arguments_are_named(gpuslice, served):
    assert "--idle-after: 'soon' is not a length" in gpuslice("top", "--idle-after=soon").err
    assert "at least 1s" in gpuslice("top", "--idle-after=0s").err
    assert "no node is called 'c'" in gpuslice("top", "c").err


@pytest.mark.parametrize(
    ("limit", "asked", "reason"),
    [("SECONDS_EACH", 100, "did not answer"), ("SECONDS_IN_ALL", agents.AT_ONCE, "was not read")],
)
async def test_agents_that_hang_are_asked_a_few_at_a_time(monkeypatch, limit, asked, reason):
    monkeypatch.setattr(agents, limit, 0.02)
    waiting, crowds = set(), []

    async def hang(method, path, *_, **__):
        if method == "POST":
            return b'{"status": {"token": "made"}}'
        waiting.add(path)
        crowds.append(len(waiting))
        try:
            await asyncio.Event().wait()
        finally:
            waiting.remove(path)

    nodes = [str(number) for number in range(100)]
    pods = [decode(agent_pod(node)) for node in nodes]
    answers = await agents.Agents(SimpleNamespace(request=hang)).read(pods, nodes)

    assert (max(crowds), len(crowds), waiting) == (agents.AT_ONCE, asked, set())
    assert [reason in str(answer) for answer in answers.values()] == [True] * 100


def test_the_charts_agent_is_the_one_that_is_looked_for():
    template = render()["DaemonSet", "gpuslice-agent"]["spec"]["template"]
    agent = template["spec"]["containers"][0]
    assert LABELS.items() <= template["metadata"]["labels"].items()
    assert f"--listen=:{agent['ports'][0]['containerPort']}" in agent["args"]


def test_the_real_api_server_finds_the_pod_and_its_refusal_is_shown(gpuslice, control_plane):
    admin = control_plane.admin
    uid = admin.create(NODES, {"metadata": {"name": "a"}})["metadata"]["uid"]
    admin.create(DEVICES, device_manifest("a", uid, inventory_of("a"), NOW))
    agent = agent_pod("a", "default")
    del agent["metadata"]["uid"]
    admin.create(PODS, agent)
    admin.patch(f"{PODS}/agent-a/status", {"status": {"phase": "Running", "podIP": "127.0.0.1"}})

    result = gpuslice("top", f"--kubeconfig={control_plane.kubeconfig}")

    assert "cannot read a: the API server answered 400: address not allowed" in result.said
