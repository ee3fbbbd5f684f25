"""Whether a pod's labels protect it, in our spelling, Koordinator's or KAI's."""

from collections.abc import Mapping

from gpuslice.domain import names

KOORDINATOR_LABEL = "quota.scheduling.koordinator.sh/preemptible"
KAI_LABEL = "kai.scheduler/preemptibility"
# Each label's value that protects, and the one that does not. The first with either counts.
VALUES = {
    names.PREEMPTIBLE: ("false", "true"),
    KOORDINATOR_LABEL: ("false", "true"),
    KAI_LABEL: ("non-preemptible", "preemptible"),
}


def deciding_label(labels: Mapping[str, str]) -> str | None:
    return next(
        (key for key, known in VALUES.items() if labels.get(key, "").lower() in known), None
    )


def is_protected(labels: Mapping[str, str]) -> bool:
    key = deciding_label(labels)
    return key is not None and labels[key].lower() == VALUES[key][0]
