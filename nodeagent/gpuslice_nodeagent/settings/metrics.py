"""What the agent's metrics tell, and to whom."""

from dataclasses import dataclass

from gpuslice.domain.errors import UserError
from gpuslice.domain.pod_labels import DEFAULT_KEYS, LABEL_KEY

# Each adds a series for every pod that has it.
MAX_POD_LABELS = 64


@dataclass(frozen=True, kw_only=True)
class MetricsSettings:
    # Whether a reader needs a token. None means that it does off loopback.
    auth: bool | None = None
    pod_labels: frozenset[str] = frozenset(DEFAULT_KEYS)


def parse_pod_labels(text: str) -> frozenset[str]:
    keys = frozenset(filter(None, map(str.strip, text.split(","))))
    for key in sorted(keys):
        if not LABEL_KEY.fullmatch(key):
            raise UserError(f"--pod-labels: {key[:80]!r} is not a label's key, such as team")
    if len(keys) > MAX_POD_LABELS:
        raise UserError(f"--pod-labels takes at most {MAX_POD_LABELS} keys")
    return keys
