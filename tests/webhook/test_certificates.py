"""The API server keeps trusting the webhook."""

import asyncio
import base64
import contextlib
import ssl
import time
from datetime import timedelta

import pytest

from gpuslice.domain import names
from gpuslice.kube.api import connect
from gpuslice.runtime.address import Address
from gpuslice.runtime.certificates import self_signed, unexpired
from gpuslice.sim.cluster import AdminError, free_port
from gpuslice.sim.installation import is_ready
from gpuslice_extender.webhook.service import WebhookSettings, run_webhook
from tests.stack import pod_manifest
from tests.support.cluster import MUTATING_WEBHOOKS, PODS
from tests.support.wait import eventually, eventually_async

CONFIGURATION = f"{MUTATING_WEBHOOKS}/gpuslice"


def is_normalised(stack):
    pod = stack.admin.create(f"{PODS}?dryRun=All", pod_manifest("p", gpu=30))
    return names.GPU_SHARED in pod["spec"]["containers"][0]["resources"]["limits"]


def works(stack):
    with contextlib.suppress(AdminError):
        return is_normalised(stack)


def bundle(stack):
    return base64.b64decode(
        stack.admin.get(CONFIGURATION)["webhooks"][0]["clientConfig"]["caBundle"]
    )


def set_bundle(stack, pem):
    webhook = {
        "name": "pods.gpuslice.io",
        "clientConfig": {"caBundle": base64.b64encode(pem).decode()},
    }
    strategic = "application/strategic-merge-patch+json"
    stack.admin.request("PATCH", CONFIGURATION, {"webhooks": [webhook]}, strategic)


def served(stack):
    return ssl.get_server_certificate(("127.0.0.1", stack.webhook_port))


def test_replicas_share_the_bundle_and_repair_it(stack):
    stack.start_webhook()
    port = free_port()
    stack.start("webhook", f"--listen=127.0.0.1:{port}").wait_until(
        lambda: is_ready(port, tls=True)
    )
    assert len(unexpired(bundle(stack))) == 2
    set_bundle(stack, b"rubbish")
    eventually(lambda: len(unexpired(bundle(stack))) == 2)
    eventually(lambda: works(stack))


async def test_rotation_under_load_fails_no_pod(stack):
    stack.start_webhook().kill()
    settings = WebhookSettings(
        listen=Address("127.0.0.1", stack.webhook_port), certificate_lifetime=timedelta(seconds=10)
    )

    def load():
        seen, deadline = set(), time.monotonic() + 30
        while len(seen) < 3:
            assert is_normalised(stack)
            assert time.monotonic() < deadline
            seen.add(served(stack))
            time.sleep(0.05)

    async with connect(stack.plane.kubeconfig) as api:
        webhook = asyncio.create_task(run_webhook(api, settings))
        try:
            await eventually_async(lambda: is_ready(stack.webhook_port, tls=True))
            await asyncio.to_thread(load)
        finally:
            webhook.cancel()
            await asyncio.wait([webhook])


def test_a_mounted_certificate_reloads_and_a_wrong_bundle_names_itself(stack, tmp_path):
    first, second = (self_signed(frozenset({"127.0.0.1"}), timedelta(days=1)) for _ in range(2))
    (tmp_path / "tls.crt").write_bytes(first.pem)
    (tmp_path / "tls.key").write_bytes(first.key_pem)
    webhook = stack.start_webhook(f"--tls-dir={tmp_path}")
    with pytest.raises(AdminError, match=r"pods\.gpuslice\.io.*certificate"):
        is_normalised(stack)
    set_bundle(stack, first.pem + second.pem)
    eventually(lambda: works(stack))

    (tmp_path / "tls.crt").write_bytes(second.pem)
    eventually(lambda: "keeping the last good certificate" in webhook.output())
    assert served(stack).encode() == first.pem
    (tmp_path / "tls.key").write_bytes(second.key_pem)
    eventually(lambda: served(stack).encode() == second.pem)
    assert is_normalised(stack)
