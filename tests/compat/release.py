"""What release 0.1.0 printed, served and stored, and how to compare this release with it.

Every sample came from that release, and is never brought up to date. Its cluster was one real
kubelet with three simulated cards. Of the Node and the pods, the samples keep what gpuslice reads.
"""

import json
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

SAMPLES = Path(__file__).with_name("0.1.0")
AGENT_FLAGS = ("--simulate=a100-80gb:3", "--isolation=hami-core", "--tokens=900")


def sample(name):
    return json.loads((SAMPLES / name).read_text())


def lost(old, new, ignoring=(), path="$"):
    """Where `new` lacks or changes something of `old`. The keys in `ignoring` keep only a type."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing = [f"{path}.{key} is gone" for key in old.keys() - new.keys()]
        return missing + [
            each
            for key in old.keys() & new.keys()
            if key not in ignoring or type(old[key]) is not type(new[key])
            for each in lost(old[key], new[key], ignoring, f"{path}.{key}")
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return [each for at, pair in pairs for each in lost(*pair, ignoring, f"{path}[{at}]")]
    return [] if (old, type(old)) == (new, type(new)) else [f"{path} was {old!r}, and is {new!r}"]


def parameters_of(command):
    """By flag, or by position for an argument. Sets are mappings, so that they may grow."""
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    return {
        str(arguments.index(each)) if each in arguments else name: {
            "default": json.loads(json.dumps(each.default, default=str)),
            "required": each.required,
            "takesValue": not getattr(each, "is_flag", False),
            "repeats": each.multiple or each.nargs == -1,
            "variable": each.envvar,
            "choices": _choices(each.type_descriptor.annotation),
        }
        for each in command.params
        for name in (*each.opts, *each.secondary_opts)
    }


def _choices(kind):
    return dict.fromkeys(str(each) for each in getattr(kind, "__members__", {}).values())


def metrics_in(text):
    """The type and the label names of each of our metrics that has a sample."""
    return {
        each.name: {"type": family.type, "labels": dict.fromkeys(sorted(each.labels))}
        for family in text_string_to_metric_families(text)
        for each in family.samples
        if each.name.startswith("gpuslice_") and not each.name.endswith("_created")
    }
