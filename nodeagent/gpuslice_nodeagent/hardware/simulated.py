"""Simulated cards, for machines without a GPU. Used only when asked for."""

import uuid
from pathlib import Path

from gpuslice.domain.card_models import MODELS, Model
from gpuslice.domain.errors import UserError
from gpuslice.domain.inventory import MAX_GPUS_PER_NODE, Gpu, Traits
from gpuslice.domain.quantity import MI
from gpuslice_nodeagent.hardware.backend import UNKNOWN_SIZE, Scan, in_common
from gpuslice_nodeagent.hardware.conditions import ConditionsFile, SimulatedCard
from gpuslice_nodeagent.hardware.simulated_mig import SimulatedMig

DRIVER_VERSION = "simulated"


def parse_cards(text: str) -> list[Model]:
    """One model a card, from text such as `t4:1,a100-80gb:8`."""
    cards: list[Model] = []
    for part in text.split(","):
        name, _, count = (word.strip() for word in part.lower().partition(":"))
        if not (count.isascii() and count.isdecimal() and len(count) < 10 and int(count) > 0):
            raise UserError(f"--simulate: {part[:40]!r} is not MODEL:COUNT, such as a100-80gb:8")
        if name not in MODELS:
            raise UserError(f"--simulate: no model {name[:40]!r}; there are {', '.join(MODELS)}")
        if len(cards) + int(count) > MAX_GPUS_PER_NODE:
            raise UserError(f"--simulate: a node has at most {MAX_GPUS_PER_NODE} GPUs")
        cards += [MODELS[name]] * int(count)
    return cards


class SimulatedBackend:
    """Cards in pairs behind PCIe ports, four to a NUMA node."""

    def __init__(
        self,
        node_name: str,
        cards: str,
        conditions: Path | None = None,
        state_dir: Path | None = None,
    ) -> None:
        models = parse_cards(cards)
        self._conditions = ConditionsFile(conditions)
        # As with a real driver, events from before the start are not delivered.
        self._raised = {minor: len(card.xids) for minor, card in self._conditions.read().items()}
        self._gpus = tuple(
            Gpu(
                uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{node_name}/{model.name}/{index}')}",
                minor=index,
                model=model.name,
                memory_bytes=model.memory_mib * MI,
                note="" if model.memory_mib else UNKNOWN_SIZE,
                numa_node=index // 4,
                pcie_id=f"0000:00:{index // 2:02x}.0",
                bus_id=f"0000:{index + 1:02x}:00.0",
                nvswitch_links=model.nvswitch_links,
            )
            for index, model in enumerate(models)
        )
        self._traits = Traits(
            compute_capability=in_common(model.compute_capability for model in models),
            memory_mib=in_common(model.memory_mib for model in models) or None,
        )
        profiles = {gpu.uuid: models[gpu.minor].mig for gpu in self._gpus}
        self.mig = SimulatedMig(profiles, state_dir, node_name)

    def open(self) -> None:
        """There is no driver to wait for."""

    def scan(self) -> Scan:
        conditions = self._conditions.read()
        cards = [(gpu, conditions.get(gpu.minor, SimulatedCard(gpu.minor))) for gpu in self._gpus]
        raised, self._raised = self._raised, {card.minor: len(card.xids) for _, card in cards}
        return Scan(
            tuple(gpu for gpu, card in cards if not card.lost),
            DRIVER_VERSION,
            tuple(f"the GPU at index {card.minor} is lost" for _, card in cards if card.lost),
            tuple(
                (gpu.uuid, xid)
                for gpu, card in cards
                for xid in card.xids[raised.get(card.minor, 0) :]
            ),
            {gpu.uuid: card.ecc_errors for gpu, card in cards if not card.lost},
            self._traits,
        )

    def close(self) -> None:
        """There is nothing to release."""
