"""Keep a namespace's LimitRanges working, although we respell requests.

The API server fills in their defaults before it calls us, and again after. It then wants every
resource that has a minimum or a maximum in every container. A maximum is also a default.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from gpuslice.domain import names
from gpuslice.domain.quantity import Quantity, parse_quantity
from gpuslice.domain.request import RequestError
from gpuslice.kube.limit_ranges import DEFAULTS_ANNOTATION, LimitRange, LimitRangeItem
from gpuslice.kube.objects import Container
from gpuslice.kube.pods import resources_of
from gpuslice_extender.webhook.spellings import GPU_RESOURCES

Amounts = dict[str, Quantity]

_DEFAULTS_ENTRY = re.compile(r"(?:LimitRanger plugin set: )?(.*) (request|limit) for .* (\S+)")
_MEMORY = frozenset({names.GPU_MEMORY, names.GPU_MEMORY_RATIO})


@dataclass(frozen=True)
class WrittenAmounts:
    """A container's GPU resources, by who wrote them."""

    # The author's, and the defaults that complete them.
    asked: Amounts
    # Defaults of 0, which ask for nothing and must stay, for the API server's check.
    zeros: Amounts
    # Each default in `asked`, with the LimitRange that it comes from.
    defaults: dict[str, str]


class LimitRanges:
    def __init__(self, ranges: Iterable[LimitRange], annotations: Mapping[str, str]) -> None:
        self._items = [
            (each.metadata.name, item)
            for each in ranges
            for item in each.spec.limits or ()
            if item.type in ("Container", "Pod")
        ]
        self._default_from = {
            resource: name
            for name, item in self._items
            for resource in GPU_RESOURCES & {*item.default, *item.default_request}
        }
        note = annotations.get(DEFAULTS_ANNOTATION, "") if self._default_from else ""
        self._filled_in = {
            (entry[3], entry[2], resource)
            for entry in map(_DEFAULTS_ENTRY.fullmatch, (part[:2000] for part in note.split("; ")))
            if entry
            for resource in entry[1].split(", ")
        }

    def sources(self, container: Container) -> WrittenAmounts:
        sides = {"request": container.resources.requests, "limit": container.resources.limits}
        written = {
            name: amount
            for side, amounts in sides.items()
            for name, amount in amounts.items()
            if name in GPU_RESOURCES and (container.name, side, name) not in self._filled_in
        }
        defaults = {
            name: amount
            for name, amount in resources_of(container).items()
            if name in self._default_from and name not in written
        }
        zeros = {
            name: amount
            for name, amount in (defaults | written).items()
            if name in self._default_from and not parse_quantity(amount)
        }
        written = {name: amount for name, amount in written.items() if name not in zeros}
        used = [name for name in defaults if name not in zeros and _completes(name, written)]
        return WrittenAmounts(
            asked={name: defaults[name] for name in used} | written,
            zeros=zeros,
            defaults={name: self._default_from[name] for name in used},
        )

    def is_default(self, container: str, side: str, resource: str) -> bool:
        return (container, side, resource) in self._filled_in

    def check(self, container: str, after: Amounts) -> None:
        """Raises RequestError if the API server would refuse `after`, or could not check it."""
        for name, item in self._items:
            for resource in sorted(GPU_RESOURCES & {*item.max, *item.min}):
                if problem := next(self._problems(item, resource, after), None):
                    raise RequestError(
                        f"container {container[:63]!r}: the LimitRange {name[:63]!r} {problem}"
                    )

    def _problems(self, item: LimitRangeItem, resource: str, after: Amounts) -> Iterator[str]:
        bounded = {name for _, each in self._items for name in (*each.max, *each.min)}
        if resource not in names.NORMAL_RESOURCES:
            if resource not in after or not bounded & _MEMORY:
                yield (
                    f"bounds {resource}, which a slice does not keep; have its owner bound "
                    f"{names.GPU_MEMORY_RATIO} or {names.GPU_MEMORY} instead, with a default of 0"
                )
            return
        amount = parse_quantity(after.get(resource, 0))
        if not amount and resource in _MEMORY and not (resource in after and bounded >= _MEMORY):
            yield (
                f"bounds {resource}, so ask for memory with that; or have its owner bound both "
                "units of memory, each with a default of 0"
            )
        elif not amount and resource not in _MEMORY:
            if item.type == "Pod" or resource not in self._default_from:
                yield f"bounds {resource}, so add that"
        elif resource in item.max and amount > parse_quantity(item.max[resource]):
            yield f"allows at most {resource}: {item.max[resource]}; ask for less"
        elif item.type != "Pod" and amount < parse_quantity(item.min.get(resource, 0)):
            yield f"wants at least {resource}: {item.min[resource]}; ask for more"


def blame(defaults: Mapping[str, str]) -> str:
    """To follow a message about a request that its author wrote only in part."""
    ranges = sorted({repr(name[:63]) for name in defaults.values()})
    return (
        f" (the LimitRange {', '.join(ranges)} adds {', '.join(sorted(defaults))} to every "
        "container; its owner can set the default and defaultRequest to 0)"
    )


def _completes(default: str, written: Amounts) -> bool:
    """Whether a default adds to what the author wrote, and does not contradict it."""
    if not written:
        return True
    in_normal_words = {default, *written} <= names.NORMAL_RESOURCES
    return in_normal_words and not (default in _MEMORY and _MEMORY & written.keys())
