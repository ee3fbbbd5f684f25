"""The Device CRD. The chart's copy is the only one; the wheel carries it beside this module."""

from pathlib import Path

from gpuslice.formats.yaml_reader import load_document
from gpuslice.kube.api import Json

_IN_WHEEL = Path(__file__).with_name("devices.yaml")
_IN_CHECKOUT = Path(__file__).parents[2] / "manifests" / "files" / "devices.yaml"


def device_crd() -> Json:
    crd: Json = load_document((_IN_WHEEL if _IN_WHEEL.exists() else _IN_CHECKOUT).read_bytes())
    return crd
