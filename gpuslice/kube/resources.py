"""The kinds of object that we use, and where the API server keeps them."""

from dataclasses import dataclass

from gpuslice.domain.errors import UserError
from gpuslice.domain.text import is_name


@dataclass(frozen=True)
class Resource:
    prefix: str
    plural: str

    @property
    def api_version(self) -> str:
        return self.prefix.split("/", 2)[2]

    @property
    def crd_name(self) -> str:
        return f"{self.plural}.{self.api_version.partition('/')[0]}"

    def path(self, name: str = "", namespace: str = "", subresource: str = "") -> str:
        parts = [self.prefix]
        if namespace:
            parts += ["namespaces", _segment(namespace)]
        parts.append(self.plural)
        if name:
            parts.append(_segment(name))
        if subresource:
            parts.append(subresource)
        return "/".join(parts)


def parse_reference(text: str) -> tuple[str, str]:
    namespace, _, name = text.partition("/")
    if not (is_name(namespace) and is_name(name)):
        raise UserError(f"{text[:80]!r} is not NAMESPACE/NAME")
    return namespace, name


def _segment(name: str) -> str:
    if not is_name(name):
        raise UserError(f"{name[:80]!r} is not the name of a Kubernetes object")
    return name


CONFIG_MAPS = Resource("/api/v1", "configmaps")
EVENTS = Resource("/api/v1", "events")
LIMIT_RANGES = Resource("/api/v1", "limitranges")
NAMESPACES = Resource("/api/v1", "namespaces")
NODES = Resource("/api/v1", "nodes")
PODS = Resource("/api/v1", "pods")
VOLUME_CLAIMS = Resource("/api/v1", "persistentvolumeclaims")
RESOURCE_QUOTAS = Resource("/api/v1", "resourcequotas")
DISRUPTION_BUDGETS = Resource("/apis/policy/v1", "poddisruptionbudgets")
LEASES = Resource("/apis/coordination.k8s.io/v1", "leases")
MUTATING_WEBHOOKS = Resource(
    "/apis/admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations"
)
CRDS = Resource("/apis/apiextensions.k8s.io/v1", "customresourcedefinitions")
DEVICES = Resource("/apis/scheduling.koordinator.sh/v1alpha1", "devices")
RUNTIME_CLASSES = Resource("/apis/node.k8s.io/v1", "runtimeclasses")
DAEMON_SETS = Resource("/apis/apps/v1", "daemonsets")
DEPLOYMENTS = Resource("/apis/apps/v1", "deployments")
REPLICA_SETS = Resource("/apis/apps/v1", "replicasets")
STATEFUL_SETS = Resource("/apis/apps/v1", "statefulsets")
JOBS = Resource("/apis/batch/v1", "jobs")
CRON_JOBS = Resource("/apis/batch/v1", "cronjobs")
PRIORITY_CLASSES = Resource("/apis/scheduling.k8s.io/v1", "priorityclasses")
