"""Text from files and cluster objects, made safe to show."""

import re

_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


def printable(text: str) -> str:
    """Spell out control characters, so that the text cannot move the cursor or break its line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def is_name(text: str) -> bool:
    """Whether an object could be called this. Nothing else may become part of a path."""
    return _NAME.fullmatch(text) is not None
