"""Which pods the selectors of other pods may be about."""

from collections import Counter
from collections.abc import Iterable, Mapping

from gpuslice.domain.selectors import Selector

_ANY_POD = ("", "")


class LabelWatch:
    def __init__(self) -> None:
        self._by_uid: dict[str, list[tuple[str, str]]] = {}
        self._watched = Counter[tuple[str, str]]()

    def set(self, uid: str, selectors: Iterable[Selector]) -> None:
        for label in self._by_uid.pop(uid, ()):
            self._watched[label] -= 1
            if not self._watched[label]:
                del self._watched[label]
        if labels := [label for selector in selectors for label in _one_of(selector)]:
            self._by_uid[uid] = labels
            self._watched.update(labels)

    def may_select(self, labels: Mapping[str, str]) -> bool:
        """In doubt they do."""
        return any(label in self._watched for label in (_ANY_POD, *labels.items()))


def _one_of(selector: Selector) -> list[tuple[str, str]]:
    """Every pod that the selector matches has one of these labels."""
    for label in selector.match_labels.items():
        return [label]
    for rule in selector.match_expressions:
        if rule.operator == "In":
            return [(rule.key, value) for value in rule.values or ()]
    return [_ANY_POD]
