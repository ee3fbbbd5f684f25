"""The GPU models to which a pod's nodeSelector and required node affinity confine it."""

from collections.abc import Iterable

from gpuslice.domain import names
from gpuslice.domain.demand import ANY_MODEL, ModelSet
from gpuslice.domain.node_rules import NodeSelectorTerm
from gpuslice.kube.objects import PodSpec

# Each label that names a node's model, and what its values put before Koordinator's spelling.
_MODEL_LABELS = {names.MODEL_LABEL: "", "nvidia.com/gpu.product": "NVIDIA-"}
# Affinity only informs the packing policy, so an outsized one is ignored, not refused.
_MAX_TERMS = 32


def required_models(spec: PodSpec) -> ModelSet:
    models = ANY_MODEL
    for key, value in (spec.node_selector or {}).items():
        if key in _MODEL_LABELS:
            models &= _named(key, [value])
    affinity = spec.affinity and spec.affinity.node_affinity
    required = affinity and affinity.required_during_scheduling_ignored_during_execution
    terms = required and required.node_selector_terms
    if terms and len(terms) <= _MAX_TERMS:
        any_term = ModelSet()
        for term in terms:
            any_term |= _allowed_by(term)
        models &= any_term
    return models


def _allowed_by(term: NodeSelectorTerm) -> ModelSet:
    models = ANY_MODEL
    for rule in (term.match_expressions or ())[:_MAX_TERMS]:
        if rule.key in _MODEL_LABELS and rule.operator in ("In", "NotIn"):
            named = _named(rule.key, rule.values or ())
            models &= named if rule.operator == "In" else ~named
    return models


def _named(key: str, values: Iterable[str]) -> ModelSet:
    return ModelSet(frozenset(value.removeprefix(_MODEL_LABELS[key]) for value in values))
