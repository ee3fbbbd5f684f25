"""The webhook's own certificate, made in memory and rotated without a restart.

Each replica signs its own short-lived certificate and adds it to the webhook configuration's CA
bundle. No key is ever stored or shared, so the webhook needs no access to Secrets.
"""

import base64
import ssl
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import msgspec
import structlog

from gpuslice.kube.api import Api, Json
from gpuslice.kube.informer import Store, field_equals
from gpuslice.kube.objects import Fields, KubeObject
from gpuslice.kube.resources import MUTATING_WEBHOOKS
from gpuslice.runtime.certificates import Certificate, self_signed, unexpired
from gpuslice.runtime.process import run_together
from gpuslice.runtime.workqueue import WorkQueue

# Time for every API server to see a new bundle, before we present what is new in it.
PROPAGATION_SECONDS = 2.0
# Configurations are called in the order of their names. This one of ours, if any, comes last.
LAST_PREFIX = "zz-"
_LOCAL_HOSTS = frozenset({"localhost", "127.0.0.1"})

log = structlog.get_logger()


class _Service(Fields):
    namespace: str
    name: str


class _ClientConfig(Fields):
    url: str = ""
    service: _Service | None = None
    ca_bundle: bytes = b""

    @property
    def host(self) -> str:
        if self.service:
            return f"{self.service.name}.{self.service.namespace}.svc"
        return urlsplit(self.url).hostname or "localhost"


class _Webhook(Fields):
    name: str
    client_config: _ClientConfig


class Configuration(KubeObject):
    webhooks: list[_Webhook] = msgspec.field(default_factory=list)


class OwnCertificate:
    def __init__(
        self, api: Api, configuration: str, context: ssl.SSLContext, lifetime: timedelta
    ) -> None:
        self._api = api
        self._name = configuration
        self._context = context
        self._lifetime = lifetime
        self._queue = WorkQueue(self._reconcile)
        self._store, self._last = (
            Store(
                api,
                MUTATING_WEBHOOKS,
                Configuration,
                lambda _: self._queue.add(configuration),
                field_selector=field_equals("metadata.name", name),
            )
            for name in (configuration, LAST_PREFIX + configuration)
        )
        self._serving = self._next = self_signed(_LOCAL_HOSTS, lifetime)
        self._serving.load_into(context)
        self._published_at: float | None = None
        self._presented = False

    def why_untrusted(self) -> str | None:
        if not self._presented or self._serving.expires < datetime.now(UTC):
            return self._store.why_stale() or f"its certificate is not in {self._name}'s CA bundle"
        if self._name not in self._store.objects:
            return f"the MutatingWebhookConfiguration {self._name} is missing"
        return None

    async def run(self) -> None:
        await run_together(self._store.run(), self._last.run(), self._work())

    async def _work(self) -> None:
        await self._store.synced.wait()
        self._queue.add(self._name)
        await self._queue.run()

    async def _reconcile(self, name: str) -> float:
        configuration = self._store.objects.get(name)
        webhooks = configuration.webhooks if configuration else []
        if configuration is None:
            log.warning("no pod reaches this webhook: its configuration is missing", name=name)
        hosts = _LOCAL_HOSTS | {webhook.client_config.host for webhook in webhooks}
        if self._seconds_to_renewal(self._next) <= 0 or not hosts <= self._next.hosts:
            self._next, self._published_at = self_signed(hosts, self._lifetime), None

        wanted = [self._serving.pem, self._next.pem] if self._presented else [self._next.pem]
        for each in (*self._store.objects.values(), *self._last.objects.values()):
            if patch := _bundle_patch(each, wanted):
                await self._api.patch(
                    MUTATING_WEBHOOKS, each.metadata.name, patch, kind="strategic"
                )
                # The watch now brings the patched object, and with it another turn.
                return PROPAGATION_SECONDS
        if self._next is not self._serving or not self._presented:
            self._published_at = self._published_at or time.monotonic()
            wait = self._published_at + PROPAGATION_SECONDS - time.monotonic()
            if configuration and wait > 0:
                return wait
            self._next.load_into(self._context)
            self._serving, self._presented = self._next, True
            log.info("serving a new certificate", expires=self._serving.expires.isoformat())
        return self._seconds_to_renewal(self._serving)

    def _seconds_to_renewal(self, certificate: Certificate) -> float:
        return (certificate.expires - self._lifetime / 2 - datetime.now(UTC)).total_seconds()


def _bundle_patch(configuration: Configuration, wanted: list[bytes]) -> Json | None:
    """Add our certificates beside the other replicas', and drop the expired ones meanwhile."""
    webhooks = []
    for webhook in configuration.webhooks:
        present = unexpired(webhook.client_config.ca_bundle)
        if missing := [pem for pem in unexpired(b"".join(wanted)) if pem not in present]:
            bundle = base64.b64encode(b"".join(present + missing)).decode()
            webhooks.append({"name": webhook.name, "clientConfig": {"caBundle": bundle}})
    metadata = {"resourceVersion": configuration.metadata.resource_version}
    return {"metadata": metadata, "webhooks": webhooks} if webhooks else None
