"""Which column each node has, looked up for thousands of names at once."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from gpuslice.scheduling.packing.levels import Ints

# At this many slots a name, about one name in twenty loses its slot to another.
_SLOTS_PER_NAME = 8
_MANY_NAMES = 200


class Columns:
    """Column 0 stands for every unknown name. A removed node's column is used again."""

    def __init__(self) -> None:
        self.names = [""]
        self._of: dict[str, int] = {}
        self._vacant: list[int] = []
        self._indexed = False

    def fork(self) -> "Columns":
        self._index()
        other = copy(self)
        other.names, other._of, other._vacant = [*self.names], {**self._of}, [*self._vacant]
        return other

    def assign(self, name: str) -> int:
        if name not in self._of:
            if not self._vacant:
                self._vacant.append(len(self.names))
                self.names.append(name)
            column = self._of[name] = self._vacant.pop()
            self.names[column] = name
            self._indexed = False
        return self._of[name]

    def release(self, name: str) -> int:
        column = self._of.pop(name)
        self.names[column] = ""
        self._vacant.append(column)
        self._indexed = False
        return column

    def __call__(self, names: Sequence[str]) -> Ints:
        if len(names) < _MANY_NAMES:
            return np.array([self._of.get(name, 0) for name in names], np.int64)
        # A dict misses the CPU's cache on every name, and takes twice as long. Equal hashes count
        # as equal names: they have 64 bits, and bind looks the node up by its name in any case.
        self._index()
        hashes = _hashes(names)
        columns = self._slots.take(hashes & (len(self._slots) - 1)).astype(np.int64)
        missed = np.flatnonzero(self._hashes.take(columns) != hashes)
        columns[missed] = [self._of.get(names[index], 0) for index in missed.tolist()]
        return columns

    def first_by_name(self, columns: Ints) -> int:
        """The index in `columns` of the node whose name sorts first."""
        self._index()
        return int(self._ranks[columns].argmin())

    def _index(self) -> None:
        if self._indexed:
            return
        self._indexed = True
        self._ranks = np.argsort(sorted(range(len(self.names)), key=self.names.__getitem__))
        self._hashes = _hashes(self.names)
        self._slots = np.zeros(1 << (_SLOTS_PER_NAME * len(self.names)).bit_length(), np.int32)
        taken = np.fromiter(self._of.values(), np.int64)
        self._slots[self._hashes[taken] & (len(self._slots) - 1)] = taken


def _hashes(names: Sequence[str]) -> Ints:
    return np.fromiter(map(hash, names), np.int64, len(names))
