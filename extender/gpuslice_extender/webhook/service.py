"""The webhook, assembled."""

from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path

from prometheus_client import Counter
from starlette.requests import Request
from starlette.responses import Response

from gpuslice.kube.api import Api
from gpuslice.runtime.address import Address
from gpuslice.runtime.certificates import MountedCertificate, server_context
from gpuslice.runtime.http import create_app, decode_json, json_response, read_body, serve
from gpuslice.runtime.process import run_together
from gpuslice_extender.webhook.admission import MAX_BODY_BYTES, Admission, Review
from gpuslice_extender.webhook.gpu_nodes import GpuNodeWatch
from gpuslice_extender.webhook.mutation import Rules
from gpuslice_extender.webhook.own_certificate import OwnCertificate

_REVIEWS = Counter("gpuslice_webhook_reviews", "Pods reviewed, by result.", ["result"])
_ALLOWED, _REFUSED = _REVIEWS.labels("allowed"), _REVIEWS.labels("refused")


@dataclass(frozen=True, kw_only=True)
class WebhookSettings:
    listen: Address
    rules: Rules = field(default_factory=Rules)
    configuration: str = "gpuslice"
    # Where someone else, such as cert-manager, keeps tls.crt and tls.key.
    tls_dir: Path | None = None
    certificate_lifetime: timedelta = timedelta(days=2)


async def run_webhook(api: Api, settings: WebhookSettings) -> None:
    context = server_context()
    certificate = (
        MountedCertificate(settings.tls_dir, context)
        if settings.tls_dir
        else OwnCertificate(api, settings.configuration, context, settings.certificate_lifetime)
    )
    gpu_nodes = GpuNodeWatch(api)
    admission = Admission(api, settings.rules, gpu_nodes.summary)
    app = create_app(ready=[certificate.why_untrusted, gpu_nodes.why_unsure])

    async def respond(request: Request, *, only_hide: bool) -> Response:
        review = decode_json(await read_body(request, MAX_BODY_BYTES), Review)
        answer = await admission.review(review, only_hide=only_hide)
        (_ALLOWED if answer["response"]["allowed"] else _REFUSED).inc()
        return json_response(answer)

    app.add_route("/mutate", partial(respond, only_hide=False), ["POST"])
    app.add_route("/hide", partial(respond, only_hide=True), ["POST"])
    await run_together(serve(app, settings.listen, context), certificate.run(), gpu_nodes.run())
