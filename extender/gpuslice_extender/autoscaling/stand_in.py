"""A stand-in: a pod that asks for a waiting pod's room in terms that an autoscaler can add up."""

from collections.abc import Iterator, Sequence
from itertools import islice, product

import msgspec

from gpuslice.domain import names
from gpuslice.domain.demand import ANY_MODEL
from gpuslice.domain.node_rules import NodeRules, NodeSelectorTerm
from gpuslice.domain.quantity import MI
from gpuslice.domain.selectors import Requirement
from gpuslice.kube.api import Json
from gpuslice.kube.autoscalers import HOSTNAME, digest, owner_label
from gpuslice.kube.devices import label_value
from gpuslice.kube.full_pod import AffinityTerm, FullPod
from gpuslice.kube.gangs import kept_apart
from gpuslice.kube.pods import RESTRICTED
from gpuslice.scheduling.need import Need

MAX_TERMS = 32
# cluster-autoscaler tries waiting pods on starting nodes by priority. The real pods must not take
# the stand-ins' places there, or it would add the nodes again.
_PRIORITY_CLASS = "system-cluster-critical"
_NOT_COPIED = names.SLICE_RESOURCES | {"pods", names.GANG_MEMBER}
# Only on a node without slices do the totals tell the truth.
_IDLE_NODE = {
    "labelSelector": {"matchLabels": {names.HAS_SLICES: "true"}},
    "namespaceSelector": {},
    "topologyKey": HOSTNAME,
}


def stand_in(need: Need, pod: FullPod, volumes: Sequence[NodeRules] = ()) -> Json | None:
    """Without a name. None if no new node could suit the pod."""
    rules, labels = need.pod.rules, {names.STANDS_FOR: owner_label(pod.metadata)}
    terms = _all_of([rules.required, *(it.required for it in volumes)], [*_about_cards(need)])
    if not terms:
        return None
    node_affinity: Json = {}
    if all(terms):
        selector = {"nodeSelectorTerms": [{"matchExpressions": it} for it in terms]}
        node_affinity["requiredDuringSchedulingIgnoredDuringExecution"] = selector
    if preferred := [it for it in rules.preferred if not it.preference.match_fields]:
        node_affinity["preferredDuringSchedulingIgnoredDuringExecution"] = preferred

    # A term that selects the pod itself is met by any first replica.
    near: list[AffinityTerm | Json] = [
        _from_afar(term, pod)
        for term in pod.pod_affinity.required_terms
        if not (term.label_selector and term.label_selector.matches(pod.metadata.labels))
    ]
    away = [_IDLE_NODE, *(_from_afar(it, pod) for it in pod.pod_anti_affinity.required_terms)]
    for key, rule in sorted(kept_apart(pod)):
        away.append(_among_stand_ins(labels, key or HOSTNAME, [key and need.pod.namespace, rule]))
    if need.domain and need.domain.value is None:
        near.append(_among_stand_ins(labels, need.domain.topology_key, need.domain.gang))

    amounts = _amounts(need)
    container = {
        "name": "stand-in",
        "image": "none",
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": RESTRICTED,
    }
    starting = {"key": names.STARTUP_TAINT, "operator": "Exists"}
    spec = {
        "schedulerName": names.STAND_IN_SCHEDULER,
        "priorityClassName": _PRIORITY_CLASS,
        "automountServiceAccountToken": False,
        "containers": [container],
        "nodeSelector": dict(rules.node_selector),
        # Karpenter launches nothing for the real pods, since they do not tolerate this.
        "tolerations": [*rules.tolerations, starting],
        "affinity": {
            "nodeAffinity": node_affinity,
            "podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": near},
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": away},
        },
    }
    manifest: Json = msgspec.to_builtins({"metadata": {"labels": labels}, "spec": spec})
    return manifest


def _amounts(need: Need) -> dict[str, str]:
    requests = need.pod.requests
    amounts = {name: it // 1000 for name, it in requests.items() if name not in _NOT_COPIED}
    amounts |= {
        names.GPU: need.percent,
        names.GPU_MEMORY: requests.get(names.GPU_MEMORY, 0) // 1000,
        names.GPU_SHARED: len(need.shares),
    }
    spelt = {name: str(amount) for name, amount in amounts.items() if amount}
    return spelt | ({"cpu": f"{requests['cpu']}m"} if requests.get("cpu") else {})


def _about_cards(need: Need) -> Iterator[Requirement]:
    """What totals cannot say."""
    if (cards := len(need.shares)) > 1:
        yield Requirement(names.CARD_COUNT_LABEL, "Gt", (str(cards - 1),))
    if size := max(it.request.memory_bytes for it in need.pod.demand.containers):
        yield Requirement(names.CARD_MEMORY_LABEL, "Gt", (str((size - 1) // MI),))
    if need.models != ANY_MODEL:
        operator = "NotIn" if need.models.all_but else "In"
        yield Requirement(
            names.MODEL_LABEL, operator, tuple(sorted(map(label_value, need.models.names)))
        )
    if need.domain and need.domain.value is not None:
        yield Requirement(need.domain.topology_key, "In", (need.domain.value,))


def _all_of(
    selectors: Sequence[Sequence[NodeSelectorTerm] | None], rules: list[Requirement]
) -> list[list[Requirement]]:
    """One selector for what each of them allows. Any of its terms will do."""
    choices = [[*filter(_suits_a_new_node, it)] for it in selectors if it is not None]
    return [
        [*(rule for term in terms for rule in term.match_expressions or ()), *rules]
        for terms in islice(product(*choices), MAX_TERMS)
    ]


def _suits_a_new_node(term: NodeSelectorTerm) -> bool:
    names_a_node = any(it.operator == "In" for it in term.match_fields or ())
    return bool(term.match_expressions or term.match_fields) and not names_a_node


def _from_afar(term: AffinityTerm, pod: FullPod) -> AffinityTerm:
    """Meaning the same in another namespace."""
    is_local = not term.namespaces and term.namespace_selector is None
    return msgspec.structs.replace(term, namespaces=[pod.metadata.namespace]) if is_local else term


def _among_stand_ins(labels: dict[str, str], topology_key: str, subject: object) -> Json:
    """A term about the stand-ins that have the same subject. It adds their label to `labels`."""
    label = {f"stand-in.gpuslice.io/{digest([topology_key, subject])}": "true"}
    labels |= label
    return {"labelSelector": {"matchLabels": label}, "topologyKey": topology_key}
