"""When a card fails, and what shows it to be well again. No I/O and no clock.

| Fault | Ends |
| An XID not listed below | after the quiet period |
| An XID that needs a reset | after a reboot, or once a sound driver has stopped listing the card |
| Uncorrected ECC errors | when the counter is back at zero, which takes a reset |
| No answer | once the card has answered for the quiet period |
"""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.domain.inventory import Gpu
from gpuslice_nodeagent.hardware.backend import Scan
from gpuslice_nodeagent.settings.health import HealthPolicy

_RESET_XIDS = frozenset({46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158})


class CardHealth(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    gpu: Gpu
    """As last read, so that a lost card can still be listed."""
    lost: str = ""
    reset_xid: int | None = None
    # A fault that time mends, and when it was last seen. A lost card's time starts on its return.
    passing: str = ""
    passing_at: float = 0
    ecc_errors: int = 0
    accepted_ecc_errors: int = 0
    cleared: str = ""

    @property
    def fault(self) -> str:
        if self.lost:
            return self.lost
        if self.reset_xid is not None:
            return f"XID {self.reset_xid}: the card needs a reset, or the node a reboot"
        if self.ecc_errors > self.accepted_ecc_errors:
            return "uncorrected ECC errors: the card needs a reset, or the node a reboot"
        return self.passing

    @property
    def judged(self) -> Gpu:
        return replace(self.gpu, healthy=False, note=self.fault) if self.fault else self.gpu


class Health(Struct, frozen=True, kw_only=True, rename="camel"):
    boot_id: str = ""
    driver_version: str = ""
    cards: dict[str, CardHealth] = {}

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        judged = (record.judged for record in self.cards.values())
        return tuple(sorted(judged, key=lambda gpu: (gpu.minor, gpu.uuid)))


def after_scan(
    before: Health, scan: Scan, policy: HealthPolicy, now: float, boot_id: str
) -> Health:
    """A card that no longer answers stays listed, since pods may still hold it."""
    found = {gpu.uuid: gpu for gpu in scan.gpus}
    taken = {gpu.bus_id for gpu in scan.gpus if gpu.bus_id}
    lost = "lost: " + ("; ".join(scan.faults) or "the driver no longer lists it")
    known = before.cards
    if boot_id != before.boot_id:
        known = {uuid: CardHealth(gpu=it.gpu, cleared=it.cleared) for uuid, it in known.items()}
    cards = {
        # A card that leaves the driver is reset on its return. A failed scan shows no such thing.
        uuid: replace(record, lost=lost, reset_xid=record.reset_xid if scan.faults else None)
        for uuid, record in known.items()
        # Another card in its slot has replaced it.
        if uuid not in found and record.gpu.bus_id not in taken
    }
    for uuid, gpu in found.items():
        record = replace(known.get(uuid, CardHealth(gpu=gpu)), gpu=gpu)
        cards[uuid] = _answered(record, scan.ecc_errors.get(uuid), policy, now)
    for uuid, xid in scan.xids:
        if uuid in cards and xid not in policy.ignored_xids:
            cards[uuid] = (
                replace(cards[uuid], reset_xid=xid)
                if xid in _RESET_XIDS
                else replace(cards[uuid], passing=f"XID {xid}", passing_at=now)
            )
    driver = scan.driver_version or before.driver_version
    return Health(boot_id=boot_id, driver_version=driver, cards=cards)


def _answered(
    record: CardHealth, ecc_errors: int | None, policy: HealthPolicy, now: float
) -> CardHealth:
    if record.lost:
        record = replace(record, lost="", passing=record.lost, passing_at=now)
    if ecc_errors is not None:
        if ecc_errors < record.ecc_errors:
            # Only a reset lowers the counter.
            record = replace(record, reset_xid=None, accepted_ecc_errors=0)
        record = replace(record, ecc_errors=ecc_errors)
    if record.passing and now - record.passing_at >= policy.quiet_seconds:
        record = replace(record, passing="", passing_at=0)
    return record


def after_clearing(before: Health, tokens: Mapping[str, str]) -> Health:
    """The operator vouches for each card with a new token. One that is absent is forgotten."""
    cards = dict(before.cards)
    for uuid, token in tokens.items():
        record = cards.get(uuid)
        if record is None or token in ("", record.cleared):
            continue
        if record.lost:
            del cards[uuid]
        else:
            count = record.ecc_errors
            cards[uuid] = CardHealth(
                gpu=record.gpu, ecc_errors=count, accepted_ecc_errors=count, cleared=token
            )
    return replace(before, cards=cards)
