"""Whether kube-scheduler's filters judge a pod by a node's labels, taints and totals alone."""

from collections.abc import Mapping

from gpuslice.domain.names import SCHEDULER_NAME
from gpuslice.kube.full_pod import FullPod
from gpuslice.kube.pod_requests import FOLLOWED_RESOURCES


def is_self_contained(pod: FullPod, requests: Mapping[str, int]) -> bool:
    spec, affinities = pod.spec, (pod.pod_affinity, pod.pod_anti_affinity)
    containers = *(spec.init_containers or ()), *(spec.containers or ())
    # From Kubernetes 1.35, a node has to declare these features.
    needs_a_feature = spec.host_users is False or any(it.restart_policy_rules for it in containers)
    return (
        spec.scheduler_name == SCHEDULER_NAME
        and requests.keys() <= FOLLOWED_RESOURCES
        and all(volume.suits_any_node for volume in spec.volumes or ())
        and not any(it.required_terms for it in affinities)
        and not (spec.topology_spread_constraints or pod.host_ports)
        and not (spec.resource_claims or spec.scheduling_group or needs_a_feature)
        and not pod.metadata.unreadable
    )
