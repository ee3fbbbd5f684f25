"""MkDocs hooks, which let the same pages serve in the repository and as a site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).parent
INDEX = "README.md"


def on_config(config: MkDocsConfig) -> None:
    """Each section of the index is a group of the navigation, with a page for each row."""
    _, *parts = re.split(r"(?m)^## (.*)", (DOCS / INDEX).read_text())
    config.nav = [{"Contents": INDEX}]
    for group, text in zip(parts[::2], parts[1::2], strict=True):
        rows = re.findall(r"(?m)^\| \[(.*?)\]\((?:\.\./)?(.*?)\)", text)
        config.nav.append({group: [{title: page} for title, page in rows]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Bring in the files outside docs/ that a page links to, such as the changelog."""
    manual = "".join(it.content_string for it in files.documentation_pages())
    for path in sorted(set(re.findall(r"\]\(\.\./([^)#]+)", manual))):
        files.append(File.generated(config, path, abs_src_path=str(DOCS.parent / path)))


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"\]\((\.\./|docs/)", "](", markdown)
