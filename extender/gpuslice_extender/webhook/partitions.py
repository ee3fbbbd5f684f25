"""Where quotas exist, pods that ask for replicas, MIG instances or MPS shares come to us too.

Any scheduler could place them, but no other would keep them within their team's max.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpuslice.domain import names
from gpuslice.domain.request import RequestError
from gpuslice.domain.sharing.profiles import profile_of
from gpuslice.kube.api import Api
from gpuslice.kube.partitions import partitions_in
from gpuslice.kube.pod_requests import pod_requests
from gpuslice.kube.team_lookup import has_any_quota
from gpuslice_extender.webhook import gang_members
from gpuslice_extender.webhook.gpu_nodes import GpuNodes
from gpuslice_extender.webhook.mutation import DEFAULT_SCHEDULER, MAX_WARNINGS, Mutation
from gpuslice_extender.webhook.new_pod import NewPod, Patch, add, label
from gpuslice_extender.webhook.teams import Teams


@dataclass(frozen=True)
class PartitionRouting:
    api: Api
    teams: Teams
    nodes: Callable[[], GpuNodes]
    scheduler_name: str

    async def under_quota(self, pod: NewPod, namespace: str, mutation: Mutation) -> Mutation:
        """`mutation`, and whatever else it takes. Raises RequestError to refuse the pod."""
        asked = [resource for resource, _ in partitions_in(pod_requests(pod))]
        ours = [it for it in asked if profile_of(it) or it in self.nodes().shared_resources]
        if not ours or mutation.demand.containers:
            return mutation
        named, scheduler_name = pod.spec.scheduler_name, self.scheduler_name
        own_team = await self._team_of(pod, namespace)
        is_another = named not in ("", DEFAULT_SCHEDULER, scheduler_name)
        # A pod with no quota has no max to keep, so it may go its own way.
        if own_team == "" and (
            is_another or pod.spec.node_name or not await has_any_quota(self.api)
        ):
            return mutation
        if pod.spec.node_name:
            if own_team is None:
                return mutation
            raise RequestError(
                f"a pod that asks for {ours[0]} cannot set nodeName, as the quota of team "
                f"{own_team} would not be checked; use a nodeSelector on kubernetes.io/hostname"
            )
        patch = mutation.patch + _mark(pod)
        if named != scheduler_name:
            patch += add("/spec/schedulerName", scheduler_name)
        if names.NVIDIA_GPU in asked:  # To name our scheduler would be to ask for a whole card.
            patch += label(pod, names.CONVERT_NVIDIA_GPU, "false")
        warning = (
            f"schedulerName {named[:63]!r} is replaced by {scheduler_name}, which charges "
            f"{ours[0]} to the team; the chart's webhook.leaveSchedulers lists those to leave alone"
        )
        warnings = [warning] * is_another + mutation.warnings
        return replace(mutation, patch=patch, warnings=warnings[:MAX_WARNINGS])

    async def _team_of(self, pod: NewPod, namespace: str) -> str | None:
        """Empty if it has none, and None if that cannot be learnt."""
        named = next(filter(None, map(pod.metadata.labels.get, names.TEAM_LABELS)), None)
        if named and await self.teams.can_be_named():
            return named[:63]
        return await self.teams.of_namespace(namespace)


def _mark(pod: NewPod) -> Patch:
    """It leaves alone what the mutation has done to the other limits."""
    if pod.spec.containers and pod.spec.containers[0].resources.limits:
        key = names.GANG_MEMBER.replace("/", "~1")
        patch = add(f"/spec/containers/0/resources/limits/{key}", "0")
        return [] if gang_members.is_marked(pod) else patch
    return gang_members.mark(pod)
