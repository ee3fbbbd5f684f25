"""The README and the manual, as text."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PAGES = {
    path: path.read_text() for path in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")))
}
MANUAL = "\n".join(PAGES.values())
REFERENCE = PAGES[CHECKOUT / "docs" / "reference.md"]


def blocks(language, text=MANUAL):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def quoted(text):
    return re.findall(r"`([^`\n]+)`", text)


def section(title, text=REFERENCE):
    return text.partition(f"\n## {title}\n")[2].partition("\n## ")[0]
