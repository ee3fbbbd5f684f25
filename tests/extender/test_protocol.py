"""The routes, called directly."""

import json
import socket

from gpuslice.sim.installation import is_ready
from tests.stack import pod_manifest
from tests.support.wait import eventually


def test_names_and_whole_nodes_get_the_same_answer(stack):
    stack.add_gpu_node("large", 80)
    stack.add_gpu_node("full", 80)
    stack.add_gpu_node("small", 16)
    stack.add_node("cpu")
    stack.start_extender()
    assert stack.bind(stack.submit("tenant", gpu=100), "full") == ""
    pod, names = pod_manifest("p", memory="40Gi"), ["cpu", "full", "large", "small"]
    nodes = {"items": [stack.node(name) for name in names]}
    by_name = stack.post("filter", {"Pod": pod, "Nodes": None, "NodeNames": names}).json()
    whole = stack.post("filter", {"Pod": pod, "Nodes": nodes, "NodeNames": None}).json()
    assert (by_name["NodeNames"], whole["Nodes"]["items"]) == (["large"], [nodes["items"][2]])
    for reply in (by_name, whole):
        assert list(reply["FailedNodes"]) == ["full"]
        assert set(reply["FailedAndUnresolvableNodes"]) == {"cpu", "small"}
    scores = stack.post("prioritize", {"Pod": pod, "Nodes": nodes}).json()
    assert scores == [{"Host": name, "Score": 10 * (name == "large")} for name in names]


def test_filter_holds_nothing_while_several_nodes_pass_and_prioritize_does(stack):
    for name in "ab":
        stack.add_gpu_node(name, 16)
    stack.start_extender()
    first, second = stack.submit("first", gpu=100), stack.submit("second", gpu=100)
    for pod in (first, second, first):
        assert stack.filter(pod, "a", "b")["NodeNames"] == ["a", "b"]
    scores = stack.post("prioritize", {"Pod": first, "NodeNames": ["a", "b"]}).json()
    best, other = (each["Host"] for each in sorted(scores, key=lambda each: -each["Score"]))
    assert stack.filter(second, "a", "b")["NodeNames"] == [other]
    assert "no longer fits" in stack.bind(second, best)
    assert stack.bind(first, best) == ""
    assert "bound already" in stack.bind(first, other)


def test_nothing_is_decided_before_the_first_list(stack, proxy):
    stack.add_gpu_node("n", 16)
    extender = stack.start_extender()
    tenants = stack.submit_all(pod_manifest(f"p{n}", gpu=1) for n in range(60))
    assert [stack.bind(pod, "n") for pod in tenants] == [""] * 60
    extender.kill()

    proxy.lists_held = True
    listen = f"--listen=127.0.0.1:{stack.extender_port}"
    extender = stack.start("extender", listen, kubeconfig=proxy.kubeconfig)
    extender.wait_until(lambda: "listening" in extender.output())
    pod = stack.submit("late", gpu=1)
    assert not is_ready(stack.extender_port)
    assert "not ready" in stack.filter(pod, "n")["Error"]
    assert "not ready" in stack.bind(pod, "n")
    assert stack.post("prioritize", {"Pod": pod, "NodeNames": ["n"]}).status_code == 503

    proxy.lists_held = False
    eventually(lambda: is_ready(stack.extender_port))
    assert (stack.fits("n", gpu=40), stack.fits("n", gpu=41)) == (True, False)


def test_bad_input_is_refused_and_changes_nothing(stack):
    stack.add_gpu_node("n", 16)
    extender = stack.start_extender()
    deep = b'{"Pod":{"x":' + b"[" * 200_000 + b"]" * 200_000 + b'},"NodeNames":["n"]}'
    bodies = {
        b"": "truncated",
        b'{"Pod":': "truncated",
        b"\xff\xfe": "malformed",
        b'{"Pod":{"metadata":{"name":"\xff"}},"NodeNames":[]}': "UTF-8",
        b"[]": "Expected `object`",
        b"{}": "missing required field `Pod`",
        b'{"Pod":{}}': "neither NodeNames nor Nodes",
        b'{"Pod":{},"NodeNames":[1]}': "$.NodeNames[0]",
        b'{"Pod":{},"Nodes":{"items":[1]}}': "Expected `object`",
        b'{"Pod":{"spec":{"containers":7}},"NodeNames":[]}': "$.Pod.spec.containers",
        deep: "nested too deeply",
    }
    for verb in ("filter", "prioritize"):
        for body, cause in bodies.items():
            reply = stack.post(verb, content=body)
            assert (reply.status_code, cause in reply.json()["Error"]) == (400, True), reply.text
    assert stack.post("bind", {"PodName": 1}).status_code == 400
    for name in ("", "..", "a/../b", "a?x", "missing"):
        pod = {"metadata": {"name": name, "namespace": "default", "uid": "u"}}
        assert stack.bind(pod, "n")
    for amount in ("1e999999999", "9" * 100_000, "-5", "NaN"):
        reply = stack.filter(pod_manifest("p", gpu=amount, cpu=amount), "n")
        assert "invalid GPU request" in reply["FailedAndUnresolvableNodes"]["n"]
        assert len(json.dumps(reply)) < 500

    with socket.create_connection(("127.0.0.1", stack.extender_port)) as connection:
        connection.sendall(b"POST /filter HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999\r\n\r\n")
        assert b" 413 " in connection.recv(1000)
    endless = stack.post("filter", content=(b" " * 2**20 for _ in range(65)))
    assert "limit of 64 MiB" in endless.json()["Error"]
    assert stack.fits("n", gpu=100)
    assert "Traceback" not in extender.output()
