"""The extender's word on whether a pod's team has room for it. The partitioner waits for that."""

from msgspec import Struct

_ROOM, _EXCEPT = "its team has room for it", ", but not on "
# For a node that has no label for its model.
_MIXED = "nodes of several models"


class Clearance(Struct, frozen=True):
    """As a condition of the pod has it."""

    granted: bool
    message: str

    @classmethod
    def but_for(cls, models: set[str]) -> "Clearance":
        listed = ", ".join(sorted(it or _MIXED for it in models))
        return cls(True, _ROOM + (listed and _EXCEPT + listed))

    def covers(self, model: str | None) -> bool:
        """None asks about any node."""
        excepted = self.message.partition(_EXCEPT)[2].split(", ")
        return self.granted and (model is None or (model or _MIXED) not in excepted)
