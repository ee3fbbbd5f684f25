"""The configuration of a kube-scheduler that uses the extender."""

import copy
from typing import Any
from urllib.parse import urlsplit

from gpuslice.domain.errors import UserError
from gpuslice.domain.names import GANG_MEMBER, RESOURCE_ALIASES, SCHEDULER_NAME, SLICE_RESOURCES

# These favour empty nodes, which is the opposite of packing, or nodes that have the image.
_STOCK_SCORES_OFF = ("NodeResourcesFit", "NodeResourcesBalancedAllocation", "ImageLocality")
# Checking a node's totals is most of kube-scheduler's work, and docs/benchmarks.md has the cost in
# packing. A sample has at least 100 nodes, and when it has no room the extender nominates a node.
SAMPLE_PERCENT = 18
# With `--dedicated-scheduler`, the extender looks beyond the sample for most pods.
DEDICATED_SAMPLE_PERCENT = 8


def scheduler_config(
    extender_url: str,
    *,
    lease: tuple[str, str] | None = None,
    tls_dir: str | None = None,
    dedicated: bool = False,
) -> dict[str, Any]:
    """`lease` is a namespace and name; without one the scheduler must be the only replica.

    A `dedicated` scheduler serves only pods that name it, so all of them may need the extender.
    """
    extender: dict[str, Any] = {
        "urlPrefix": _checked(extender_url, has_tls=tls_dir is not None),
        # One node passes where the pod has no soft preference, which spares it all scoring.
        "filterVerb": "filter?pick=best",
        "prioritizeVerb": "prioritize",
        "bindVerb": "bind",
        "preemptVerb": "preempt",
        # Our 0-10 becomes 0-100, and a soft affinity is worth up to 200.
        "weight": 1,
        "nodeCacheCapable": True,
        # If the extender could be skipped, a pod would bind with no allocation.
        "ignorable": False,
        # The members of a gang wait for each other in bind.
        "httpTimeout": "300s",
    }
    if tls_dir is not None:
        extender["enableHTTPS"] = True
        extender["tlsConfig"] = {
            "caFile": f"{tls_dir}/ca.crt",
            "certFile": f"{tls_dir}/tls.crt",
            "keyFile": f"{tls_dir}/tls.key",
        }
    election: dict[str, Any] = {"leaderElect": lease is not None}
    if lease is not None:
        election |= {"resourceNamespace": lease[0], "resourceName": lease[1]}
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        # The default of 50 a second would hold back a burst. The API server has its own limits.
        "clientConnection": {"qps": 1000, "burst": 1000},
        "leaderElection": election,
        "percentageOfNodesToScore": DEDICATED_SAMPLE_PERCENT if dedicated else SAMPLE_PERCENT,
        "profiles": [
            {
                "schedulerName": SCHEDULER_NAME,
                "plugins": {"score": {"disabled": [{"name": name} for name in _STOCK_SCORES_OFF]}},
                # The stock defaults spread every Deployment. A pod's own constraints still apply.
                "pluginConfig": [
                    {
                        "name": "PodTopologySpread",
                        "args": {"defaultingType": "List", "defaultConstraints": []},
                    }
                ],
            }
        ],
        "extenders": [extender] if dedicated else _for_a_shared_scheduler(extender),
    }


def _for_a_shared_scheduler(extender: dict[str, Any]) -> list[dict[str, Any]]:
    """An extender serves every profile, so here only GPU pods and gangs may depend on it."""
    ours = sorted(SLICE_RESOURCES - RESOURCE_ALIASES.keys())
    managed = [{"name": name} for name in (*ours, GANG_MEMBER)]
    # Other pods are only scored, which keeps them from the CPU and RAM that free cards need.
    advisory = {key: value for key, value in extender.items() if not key.endswith("Verb")} | {
        "prioritizeVerb": "prioritize?pods=without-gpu",
        "ignorable": True,
        "httpTimeout": "200ms",
    }
    return [extender | {"managedResources": managed}, copy.deepcopy(advisory)]


def _checked(url: str, *, has_tls: bool) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.fragment or not url.isprintable() or " " in url:
        raise UserError(f"{url[:80]!r} is not a URL such as http://127.0.0.1:8888")
    if (parts.scheme == "https") != has_tls:
        raise UserError("an https URL and --tls-dir go together: the extender uses mutual TLS")
    return url.rstrip("/")
