"""Warn of a pod's labels that need a quota which is not there."""

import time
from collections.abc import Mapping
from typing import Protocol

from gpuslice.domain import names, preemptibility
from gpuslice.kube.api import Api
from gpuslice.kube.team_lookup import has_nameable_team, team_of
from gpuslice_extender.webhook import disruption

# A tree can be large, and only a warning depends on its being there.
_TREE_KNOWN_SECONDS = 60.0


class Teams(Protocol):
    """Each answers None if that cannot be learnt."""

    async def of_namespace(self, namespace: str) -> str | None: ...

    async def can_be_named(self) -> bool | None: ...


class ListedTeams:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._known_until = float("-inf")

    async def of_namespace(self, namespace: str) -> str | None:
        return await team_of(self._api, namespace)

    async def can_be_named(self) -> bool | None:
        if time.monotonic() < self._known_until:
            return True
        if answer := await has_nameable_team(self._api):
            self._known_until = time.monotonic() + _TREE_KNOWN_SECONDS
        return answer


async def unheeded_labels(
    teams: Teams, namespace: str, labels: Mapping[str, str], written: Mapping[str, str]
) -> list[str]:
    """`labels` are those of the admitted pod, and `written` its author's."""
    warnings = []
    if key := next((it for it in names.TEAM_LABELS if labels.get(it)), None):
        if await teams.can_be_named() is not False:
            return []
        warnings.append(
            f"label {key} has no effect here; there is no Queue of KAI's, and no ElasticQuota "
            "that a pod can name"
        )
    key = preemptibility.deciding_label(written)
    if key and preemptibility.is_protected(written) and await teams.of_namespace(namespace) == "":
        warnings.append(disruption.without_a_quota(namespace, key, written[key]))
    return warnings
