"""When to write to a node, in Koordinator's format.

Rising precedence: the defaults, the cluster's values, the first `nodeConfigs` entry that selects
the node, and the node's own annotation.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from gpuslice.domain.selectors import Requirement, Selector

CONFIG_KEY = "colocation-config"
NODE_ANNOTATION = "node.koordinator.sh/colocation-strategy"

_Positive = Annotated[float, Field(gt=0, le=1e9, strict=True)]


class SettingsError(ValueError):
    pass


class _Model(BaseModel):
    # Other keys are left alone, since Koordinator keeps more in the same place.
    model_config = ConfigDict(alias_generator=to_camel, frozen=True)


class SyncSettings(_Model):
    resource_diff_threshold: _Positive = 0.1
    update_time_threshold_seconds: _Positive = 300

    def overridden_by(self, other: "SyncSettings") -> "SyncSettings":
        given = other.model_fields_set & SyncSettings.model_fields.keys()
        return self.model_copy(update={name: getattr(other, name) for name in given})


class _Expression(_Model):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()


class _NodeSelector(_Model):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[_Expression, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        expressions = [Requirement(e.key, e.operator, e.values) for e in self.match_expressions]
        return Selector(self.match_labels, expressions).matches(labels)


class _NodeConfig(SyncSettings):
    node_selector: _NodeSelector | None = None


class ClusterSettings(SyncSettings):
    node_configs: tuple[_NodeConfig, ...] | None = None

    def for_node(self, labels: Mapping[str, str], annotations: Mapping[str, str]) -> SyncSettings:
        """A malformed annotation is passed over here; `own_settings` says what is wrong."""
        settings = SyncSettings().overridden_by(self)
        for entry in self.node_configs or ():
            if entry.node_selector is not None and entry.node_selector.matches(labels):
                settings = settings.overridden_by(entry)
                break
        try:
            return settings.overridden_by(own_settings(annotations))
        except SettingsError:
            return settings


def own_settings(annotations: Mapping[str, str]) -> SyncSettings:
    return _parse(annotations.get(NODE_ANNOTATION, ""), SyncSettings)


def parse_cluster_settings(text: str) -> ClusterSettings:
    return _parse(text, ClusterSettings)


M = TypeVar("M", bound=BaseModel)


def _parse(text: str, model: type[M]) -> M:
    try:
        return model.model_validate_json(text.removeprefix("\ufeff").strip() or "{}")
    except ValidationError as invalid:
        error = invalid.errors()[0]
        where = ".".join(map(str, error["loc"]))
        raise SettingsError(f"{where}: {error['msg']}" if where else error["msg"]) from None
