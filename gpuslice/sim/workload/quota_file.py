"""Teams' quotas from a file, read as the extender reads them from the API server."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from gpuslice.domain.errors import UserError
from gpuslice.domain.names import LAST_GOOD
from gpuslice.domain.team_quota import TeamQuota
from gpuslice.formats.yaml_reader import YamlLimits, load_documents
from gpuslice.kube.elastic_quotas import QUOTA_KINDS, ElasticQuota, QuotaObject, read_quota, resolve
from gpuslice.reports.base import listed
from gpuslice.sim.workload.jobs import DEFAULT_TEAM


def read_quotas(path: Path, teams: Collection[str]) -> list[TeamQuota]:
    """`teams` are those of the pods. Objects of other kinds are passed over."""
    try:
        with path.open("rb") as file:
            quotas = resolve(_quotas_in(load_documents(file.read(YamlLimits().size + 1))))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (UserError, msgspec.ValidationError) as error:
        raise UserError(f"{path}: {error}") from None
    for each in quotas:
        if each.causes:
            raise UserError(f"{path}: {each.kind} {each.metadata.key}: {each.causes[0]}")
    if not (in_force := [each.quota for each in quotas if each.quota]):
        raise UserError(f"{path} has no ElasticQuota with a min or max of GPUs")
    if not any(team in teams for quota in in_force for team in quota.namespaces):
        raise UserError(
            f"{path} has no quota for any pod: a quota's namespace must be a pod's team, "
            f"and those are {listed(sorted(teams), 5)}"
        )
    return in_force


def _quotas_in(documents: list[Any]) -> Iterator[ElasticQuota]:
    resources = {kind: resource for resource, kind in QUOTA_KINDS.items()}
    for document in documents:
        if not isinstance(document, dict):
            continue
        if isinstance(items := document.get("items"), list):
            yield from _quotas_in(items)
        elif resource := resources.get(str(document.get("kind"))):
            stored = msgspec.json.decode(msgspec.json.encode(document), type=QuotaObject)
            stored.metadata.namespace = stored.metadata.namespace or DEFAULT_TEAM
            # Else a malformed spec would be passed over for an earlier one.
            stored.metadata.annotations.pop(LAST_GOOD, None)
            yield read_quota(resource, stored)
