"""How close a gang's members must be, and would like to be, in our spelling, Kueue's and KAI's."""

import re
from collections.abc import Mapping

from msgspec import Struct

from gpuslice.domain.names import GANG_TOPOLOGY
from gpuslice.domain.request import RequestError

MAX_LEVELS = 8

PREFERRED_TOPOLOGY = "gpuslice.io/gang-preferred-topology"
KAI_REQUIRED = "kai.scheduler/topology-required-placement"
KAI_PREFERRED = "kai.scheduler/topology-preferred-placement"
KUEUE_REQUIRED = "kueue.x-k8s.io/podset-required-topology"
KUEUE_PREFERRED = "kueue.x-k8s.io/podset-preferred-topology"
KUEUE_SET_GROUP = "kueue.x-k8s.io/podset-group-name"
# Kueue writes this where it heeds topology itself. Its node selectors then say where pods go.
KUEUE_WORKLOAD = "kueue.x-k8s.io/workload"
# These divide a gang into parts, each with a domain of its own. We do not.
_KUEUE_SLICES = "kueue.x-k8s.io/podset-slice-"
_KAI_SEGMENTS = "kai.scheduler/segment-"
# The labels by which operators tell apart the templates that Kueue calls pod sets.
_SET_LABELS = (
    "jobset.sigs.k8s.io/replicatedjob-name",
    "ray.io/group",
    "training.kubeflow.org/replica-type",
    "training.kubeflow.org/job-role",
    "volcano.sh/task-spec",
)
_LABEL_KEY = r"([a-z0-9][a-z0-9.-]{0,252}/)?[A-Za-z0-9][\w.-]{0,62}"


class Levels(Struct, frozen=True, order=True):
    """Each is the key of a node label."""

    # The widest first.
    preferred: tuple[str, ...] = ()
    # The members of one pod set must have the same value of this. Other sets may be elsewhere.
    set_key: str = ""
    pod_set: str = ""
    # The annotations that ask for more than this.
    unheeded: tuple[str, ...] = ()


class Wishes(Struct, frozen=True):
    """Of a PodGroup or a workload, for the members that state none."""

    required: str = ""
    preferred: str = ""


NO_LEVELS = Levels()
NO_WISHES = Wishes()


def wishes_on(workload: Mapping[str, str]) -> Wishes:
    """KAI reads these annotations there. What is no key is named as one that no node has."""
    return Wishes(*(workload.get(it, "").strip()[:317] for it in (KAI_REQUIRED, KAI_PREFERRED)))


def parse_required(annotations: Mapping[str, str]) -> str:
    """The key of which the whole gang must have one value."""
    return "".join(_keys(annotations, GANG_TOPOLOGY) or _keys(annotations, KAI_REQUIRED))


def parse_levels(labels: Mapping[str, str], annotations: Mapping[str, str]) -> Levels:
    kueues = {} if KUEUE_WORKLOAD in annotations else annotations
    preferred = (
        _keys(annotations, PREFERRED_TOPOLOGY, MAX_LEVELS)
        or _keys(kueues, KUEUE_PREFERRED)
        or _keys(annotations, KAI_PREFERRED)
    )
    parts = (_KAI_SEGMENTS, _KUEUE_SLICES) if kueues else (_KAI_SEGMENTS,)
    unheeded = tuple(sorted(it for it in annotations if it.startswith(parts))[:MAX_LEVELS])
    if not (set_key := "".join(_keys(kueues, KUEUE_REQUIRED))):
        return Levels(preferred, unheeded=unheeded)
    template = next((labels[it] for it in _SET_LABELS if it in labels), "")
    return Levels(preferred, set_key, annotations.get(KUEUE_SET_GROUP, template)[:253], unheeded)


def _keys(annotations: Mapping[str, str], name: str, most: int = 1) -> tuple[str, ...]:
    text = annotations.get(name, "").strip()
    keys = [it.strip() for it in text.split(",", most - 1)] if text else []
    for key in keys:
        if not re.fullmatch(_LABEL_KEY, key, re.ASCII):
            raise RequestError(
                f"annotation {name}: {key[:40]!r} is not the key of a node label, "
                "such as topology.kubernetes.io/zone" + f"; list at most {most}" * (most > 1)
            )
    return tuple(dict.fromkeys(keys))
