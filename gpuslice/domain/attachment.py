"""How a node's runtime attaches cards to containers, and what that asks of a pod."""

from collections.abc import Collection

from msgspec import Struct

# Begins the note of a card that is off sale for that reason alone.
NOT_ATTACHABLE = "cannot be attached to a container"


class Attachment(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    # Empty where the agent has not looked at its host.
    method: str = ""
    # The runtime handler without which a pod gets no card here.
    needed_handler: str = ""
    # All that the runtime has, if it says.
    handlers: tuple[str, ...] = ()
    # Whether a pod with no request gets cards by setting NVIDIA_VISIBLE_DEVICES.
    obeys_any_pod: bool = False
    # Why the node sells no card: a sentence, a semicolon, and its fix.
    problem: str = ""


def common_handler(nodes: Collection[Attachment]) -> str:
    """The handler that GPU pods should get: some node needs it, and no node lacks it."""
    for handler in sorted({node.needed_handler for node in nodes} - {""}):
        if all(handler in node.handlers for node in nodes if node.handlers):
            return handler
    return ""
