"""Tells the Node's events and its Device what keeps cards from their goals."""

from collections.abc import Sequence

from msgspec.structs import replace
from prometheus_client import Gauge

from gpuslice.domain.sharing import annotations as nos
from gpuslice.kube.events import EventRecorder
from gpuslice.kube.objects import Metadata
from gpuslice_nodeagent.handover.choice import Method
from gpuslice_nodeagent.inventory.monitor import Monitor
from gpuslice_nodeagent.settings.handover import CDI_STRATEGIES
from gpuslice_nodeagent.sharing.card import CardController
from gpuslice_nodeagent.sharing.source import ConfigSource

_MAX_WARNINGS = 32

_CONFIG_VALID = Gauge("gpuslice_agent_config_valid", "0 while a bad config is ignored.", ["node"])


def unmet_features(features: frozenset[str], method: Method) -> list[str]:
    return [
        f"flags.{feature}Enabled is ignored: only NVIDIA's runtime can add that, and it does not "
        "attach this node's cards; set flags.plugin.deviceListStrategy to envvar"
        for feature in sorted(features)
        if method.strategies <= CDI_STRATEGIES
    ]


class ProblemReporter:
    def __init__(self, source: ConfigSource, monitor: Monitor, events: EventRecorder) -> None:
        self._source = source
        self._monitor = monitor
        self._events = events
        self._warned: set[str] = set()

    def report(
        self,
        node: Metadata,
        cards: Sequence[CardController],
        plan_errors: Sequence[str],
        config_warnings: Sequence[str],
    ) -> None:
        source = self._source
        fix = "correct it, and until then the last good config stays"
        bad_config = source.error and f"{source.error}; {fix}"
        every = [*source.warnings, *config_warnings][:_MAX_WARNINGS]
        warnings = tuple(f"{source.origin}: {warning}" for warning in every)
        failures = [*plan_errors, *(card.error for card in cards)]
        troubles = _troubles(node, cards)
        events = {
            **dict.fromkeys(warnings, "ConfigIgnored"),
            **dict.fromkeys(failures, "PartitioningFailed"),
            **dict.fromkeys(troubles, "SharingFailed"),
            bad_config: "InvalidConfig",
        }
        for message in filter(None, events.keys() - self._warned):
            self._events.warn("Node", node, events[message], message)
        if events.keys() != self._warned:
            self._monitor.report("sharing", filter(None, [bad_config, *failures, *troubles]))
            self._monitor.amend(
                "warnings", lambda it: replace(it, warnings=(*it.warnings, *warnings))
            )
        self._warned = set(events)
        _CONFIG_VALID.labels(node.name).set(not bad_config)


def _troubles(node: Metadata, cards: Sequence[CardController]) -> list[str]:
    troubles = [f"{card.gpu.uuid}: {card.trouble}" for card in cards if card.is_troubled]
    troubles += [f"{card.gpu.uuid}: {card.why_unusable}" for card in cards if card.why_unusable]
    if node.labels.get(nos.PARTITIONING_LABEL) == "mig":
        troubles += [
            f"{card.gpu.uuid}: MIG is off, and before Hopper only a reset turns it on; "
            f"run nvidia-smi -i {card.gpu.uuid} -mig 1, and reset the card"
            for card in cards
            if card.awaits_mig_mode
        ]
    return troubles
