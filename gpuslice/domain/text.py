"""Text from files and cluster objects, made safe to show."""


def printable(text: str) -> str:
    """Spell out control characters, so that the text cannot move the cursor or break its line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
