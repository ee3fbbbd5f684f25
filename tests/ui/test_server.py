"""What the server sends, with no browser and no cluster."""

import asyncio
import json
import ssl
import sys
from datetime import timedelta

import httpx
import pytest
import yaml

from gpuslice.reports.usage.metering import Metering, SliceUse
from gpuslice.runtime.certificates import self_signed
from gpuslice.sim.cluster import Child, free_port
from gpuslice.ui.board import Board
from gpuslice.ui.views import use_view
from tests.support.wait import eventually


async def test_a_page_gets_only_what_changed_and_nothing_stale_waits_for_one():
    board = Board()
    board.post("usage", 1)
    board.post("use", 2)
    waiting = asyncio.create_task(board.until_wanted("use"))
    await asyncio.sleep(0)
    assert not waiting.done()
    first = json.loads(board.news([]))
    await waiting
    values = {topic: it["value"] for topic, it in first.items()}
    assert values == {"usage": 1, "use": None, "viewer": None}
    board.post("usage", 1)
    board.post("use", 3)
    known = [it["version"] for it in first.values()]
    assert list(json.loads(board.news(known))) == ["use"]
    assert list(json.loads(board.news(known, "another viewer"))) == ["usage", "use", "viewer"]


def test_the_command_serves_https_behind_a_password_while_the_cluster_is_away(tmp_path):
    certificate = self_signed(frozenset(["127.0.0.1"]), timedelta(days=1))
    (tmp_path / "tls.crt").write_bytes(certificate.pem)
    (tmp_path / "tls.key").write_bytes(certificate.key_pem)
    (tmp_path / "password").write_text("a-long-enough-password\n")
    config = {
        "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{free_port()}"}}],
        "contexts": [{"name": "away", "context": {"cluster": "c"}}],
    }
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    flags = [
        f"--listen=127.0.0.1:{(port := free_port())}",
        f"--password-file={tmp_path / 'password'}",
        f"--tls-dir={tmp_path}",
        f"--kubeconfig={tmp_path / 'config'}",
        "--context=away",
        "--allow-host=gpus.example",
    ]
    url, trust = (
        f"https://127.0.0.1:{port}/",
        ssl.create_default_context(cafile=tmp_path / "tls.crt"),
    )
    with Child([sys.executable, "-m", "gpuslice", "ui", *flags], tmp_path / "ui.log") as server:
        server.wait_until(lambda: url in server.output())
        with httpx.Client(
            verify=trust, trust_env=False, headers={"Host": "gpus.example"}
        ) as client:
            assert client.get(url).status_code == 401
            client.auth = ("anyone", "a-long-enough-password")

            def cluster():
                return client.get(f"{url}news").json()["cluster"]["value"]

            assert "no answer from the API server" in eventually(lambda: cluster()["problem"])
            assert cluster()["name"] == "away"
        assert server.stop(grace=30) == 0


@pytest.mark.parametrize(
    ("containers", "expected"),
    [
        ([(0, 2_000), (0, 1_000)], [(0, 2, 1_000, True)]),
        ([(0, 2_000), (30, 0)], [(30, 2, 0, False)]),
        ([(0, 2_000), (None, None)], [(None, 2, None, None)]),
    ],
)
def test_a_pod_is_idle_only_if_all_its_containers_are_known_to_be(containers, expected):
    same = dict.fromkeys(("namespace", "pod", "container", "node", "uuid", "model"), "same")
    same |= dict.fromkeys(("minor", "granted_gpus", "granted_core", "granted_memory_bytes"), 1)
    uses = [
        SliceUse(
            **same,
            used_core=core,
            used_memory_bytes=1,
            idle_seconds=seconds,
            idle=None if seconds is None else seconds > 0,
        )
        for core, seconds in containers
    ]
    slices = use_view(Metering(slices=uses, unread_nodes=[])).slices
    assert [(it.core, it.memory_bytes, it.idle_seconds, it.idle) for it in slices] == expected
