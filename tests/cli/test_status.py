import json
import os
import pty
import subprocess
import sys

import pytest
import yaml
from msgspec.structs import replace

from gpuslice.domain.quantity import GI
from gpuslice.sim.cluster import Child, free_port
from tests.proxy import Fault
from tests.stack import cards
from tests.support.cluster import DEVICES, NAMESPACES

HOSTILE = "[red]fan[/] \x1b[2J\x9b\nfailed"


@pytest.fixture
def busy(cluster):
    good, bad = cards("b", 80, 80, model="H100")
    cluster.add_gpu_node("a", gpus=cards("a", 16, 16, model="T4"))
    cluster.add_gpu_node("b", gpus=[good, replace(bad, healthy=False, note=HOSTILE)])
    # Our agent would have spelled it out. Another publisher need not.
    raw = [{"op": "replace", "path": "/spec/devices/1/conditions/0/message", "value": HOSTILE}]
    cluster.admin.request("PATCH", f"{DEVICES}/b", raw, "application/json-patch+json")
    cluster.place("web", "a", 0, core=30, memory_gi=9)
    cluster.place("batch", "a", 0, core=20, memory_gi=5)
    cluster.place("model", "b", 0, core=50, memory_gi=60)
    cluster.submit("waits", memory="40Gi")
    return cluster


def on_a_terminal(*arguments, **environment):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "gpuslice", *arguments]
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | environment
    subprocess.run(command, stdout=terminal, env=environment | {"TERM": "xterm"}, check=True)
    os.close(terminal)
    with os.fdopen(reader, "rb", buffering=0) as screen:
        return screen.read(65536).decode()


def test_cards_pods_and_totals(busy, gpuslice):
    result = gpuslice("status")
    assert "gpu-0 T4 GPU-a-0 slices, healthy" in result.said
    assert "50% memory" in result.said
    assert "14Gi of 16Gi" in result.said
    assert "default/web 30%, 9Gi" in result.said
    assert "Free 38Gi of memory in all at most 20Gi on one card" in result.said
    assert "with 50% of the compute (gpu-0 of b) at most 1 whole card on one node" in result.said
    assert "Stranded 2Gi of the free memory fits no running or waiting GPU pod" in result.said
    assert r"[red]fan[/] \x1b[2J\x9b\nfailed" in result.out
    assert "\x1b" not in result.out
    assert max(map(len, result.out.splitlines())) <= 80

    report = json.loads(gpuslice("status", "-o", "json").out)
    assert report == yaml.safe_load(gpuslice("status", "-o", "yaml").out)
    assert report["totals"]["grantedMemoryBytes"] == 74 * GI
    assert report["totals"]["waitingPods"] == 1
    assert report["nodes"][1]["cards"][1]["note"] == HOSTILE

    def shown(*flags):
        nodes = json.loads(gpuslice("status", "-ojson", *flags).out)["nodes"]
        return [card["uuid"][4:] for node in nodes for card in node["cards"]]

    assert shown("a") == shown("--model", "t4") == shown("[a]*") == ["a-0", "a-1"]
    assert shown("--unhealthy") == ["b-1"]
    assert shown("--free") == ["a-0", "a-1", "b-0"]
    assert shown("-n", "default") == ["a-0", "b-0"]

    coloured = on_a_terminal("status")
    assert "\x1b[31m" in coloured
    assert "\x1b[2J" not in coloured
    assert "\x1b" not in on_a_terminal("status", NO_COLOR="1")
    assert "#####===" in on_a_terminal("status", NO_COLOR="1", PYTHONIOENCODING="ascii")


def test_a_large_cluster_is_summed_by_model(cluster, gpuslice):
    for index in range(12):
        cluster.add_gpu_node(f"n{index}", *[16] * 8)
    summary = gpuslice("status")
    assert "A100 12 96" in summary.said
    assert len(summary.out.splitlines()) < 12
    assert gpuslice("status", "--all").out.count("slices, healthy") == 96


def test_watch_shows_each_change(busy, tmp_path):
    with Child([sys.executable, "-m", "gpuslice", "status", "-w"], tmp_path / "out") as watch:
        watch.wait_until(lambda: "default/web" in watch.output())
        busy.delete("web")
        watch.wait_until(lambda: "5Gi of 16Gi" in watch.output())
        assert watch.output().count("---") == 1


@pytest.mark.parametrize("command", [["status"], ["explain", "p"], ["doctor"]])
def test_trouble_is_one_clear_line(cluster, gpuslice, tmp_path, command):
    accounts = f"{NAMESPACES}/default/serviceaccounts"
    nobody = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "nobody"}}
    cluster.admin.apply(accounts, nobody)
    token = cluster.admin.create(f"{accounts}/nobody/token", {"spec": {}})["status"]["token"]
    text = cluster.plane.kubeconfig.read_text()
    (tmp_path / "down").write_text(text.replace(f":{cluster.plane.port}", f":{free_port()}"))
    (tmp_path / "garbled").write_text("{[")
    (tmp_path / "userless").write_text(text.replace("users", "others"))
    for flags, cause in (
        (["--kubeconfig", tmp_path / "down"], "no answer from the API server"),
        (["--kubeconfig", tmp_path / "garbled"], "cannot use the kubeconfig"),
        (["--kubeconfig", tmp_path / "absent"], "cannot use the kubeconfig"),
        (["--kubeconfig", tmp_path / "userless"], "needs a cluster and a user"),
        (["--context", "other"], "other"),
        (["--kubeconfig", cluster.plane.kubeconfig_for(token)], "forbidden"),
        (["--kubeconfig", cluster.plane.kubeconfig_for("wrong")], "Unauthorized"),
    ):
        result = gpuslice(*command, *flags)
        assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
        assert cause in result.err


def test_cordon_takes_each_name_that_status_prints(cluster, gpuslice):
    cluster.add_gpu_node("n", 16, 16, by_agent=True)
    name, _, uuid, *_ = gpuslice("status").out.splitlines()[3].split()
    assert (name, uuid) == ("gpu-1", "GPU-n-1")
    for card in (name, name.upper(), uuid):
        assert gpuslice("cordon", "n", card).out == "GPU-n-1 on n cordoned\n"
        assert gpuslice("uncordon", "n", card).out == "GPU-n-1 on n uncordoned\n"


def test_a_busy_server_ends_no_command(cluster, proxy, gpuslice):
    cluster.add_gpu_node("n", 16, by_agent=True)
    proxy.faults += [Fault(verb, status=429, retry_after=0) for verb in ("GET", "PATCH")]
    assert gpuslice("cordon", "n", "0", "--kubeconfig", proxy.kubeconfig).code == 0
    assert len(proxy.writes()) == 2
