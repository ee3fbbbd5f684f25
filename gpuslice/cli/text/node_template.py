"""A node template as each autoscaler reads it: YAML, with what else to set in comments."""

import re
from collections.abc import Mapping

import yaml

from gpuslice.domain import names
from gpuslice.kube.autoscalers import NEVER_EXPIRES
from gpuslice.reports.autoscaling.node_template import AGENT_SELECTOR, NodeTemplate

_TAG_PREFIX = "k8s.io/cluster-autoscaler/node-template"
_KUBELET = f"""Start the group's kubelets with:
  --node-labels={",".join(map("=".join, AGENT_SELECTOR.items()))}
  --register-with-taints={names.STARTUP_TAINT}=true:NoSchedule"""


def karpenter(template: NodeTemplate) -> str:
    labels = template.labels
    kind = {it: labels[it] for it in (names.MODEL_LABEL, names.CARD_COUNT_LABEL) if it in labels}
    requirements = [{"key": key, "operator": "In", "values": [it]} for key, it in kind.items()]
    overlay = {
        "apiVersion": "karpenter.sh/v1alpha1",
        "kind": "NodeOverlay",
        "metadata": {
            "name": "-".join(
                ["gpuslice", *re.findall("[a-z0-9]+", " ".join(kind.values()).lower())]
            )
        },
        "spec": {"requirements": requirements, "capacity": template.resources},
    }
    taint = {"key": names.STARTUP_TAINT, "value": "true", "effect": "NoSchedule"}
    claim = {"expireAfter": NEVER_EXPIRES, "taints": [taint]}
    pool = {"spec": {"template": {"metadata": {"labels": labels}, "spec": claim}}}
    return _document(
        "Karpenter needs the feature gate NodeOverlay=true.\n"
        "Add this to a NodePool whose instance types all have these cards. The taint belongs in\n"
        "taints, and not in startupTaints. By default Karpenter drains even a busy node after 30\n"
        f"days, which expireAfter turns off.\n\n{_yaml(pool)}",
        overlay,
    )


def aws(template: NodeTemplate) -> str:
    return _document(f"Tags for the Auto Scaling group.\n{_KUBELET}", _tags(template))


def azure(template: NodeTemplate) -> str:
    tags = {key.replace("/", "_"): value for key, value in _tags(template).items()}
    return _document(f"Tags for the scale set.\n{_KUBELET}", tags)


def gce(template: NodeTemplate) -> str:
    labels, resources = (
        ",".join(map("=".join, it.items())) for it in (template.labels, template.resources)
    )
    return _document(
        "For the instance template's kube-env. Keep the variables and labels that it has.\n"
        + _KUBELET,
        {"AUTOSCALER_ENV_VARS": f"node_labels={labels};extended_resources={resources}"},
    )


def _tags(template: NodeTemplate) -> dict[str, str]:
    parts = {"resources": template.resources, "label": template.labels}
    return {f"{_TAG_PREFIX}/{part}/{key}": it for part in parts for key, it in parts[part].items()}


def _document(comment: str, content: Mapping[str, object]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in comment.splitlines()) + _yaml(content)


def _yaml(content: Mapping[str, object]) -> str:
    return yaml.safe_dump(content, sort_keys=False, width=10_000)
