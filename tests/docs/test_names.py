"""The manual names what exists, and all that is public."""

import re

import typer
import yaml

from gpuslice.cli import app
from tests.docs.pages import CHECKOUT, MANUAL, PAGES, blocks, quoted, section

CHANGELOG = CHECKOUT / "CHANGELOG.md"
FLAG = r"(?<![\w-])--[a-z][a-z-]*"
COMMANDS = {
    name: {flag for each in command.params for flag in each.opts if flag.startswith("--")}
    for name, command in typer.main.get_command(app).commands.items()
}


def anchors(text):
    titles = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page, text in (PAGES | {CHANGELOG: CHANGELOG.read_text()}).items():
        for link in re.findall(r"\]\((?!https:)([^)]+)\)", text):
            file, _, anchor = link.partition("#")
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_index_lists_every_page():
    index = PAGES[CHECKOUT / "docs" / "README.md"]
    names = {page.name for page in PAGES} - {"README.md"}
    assert {name for name in names if f"]({name}) |" not in index} == set()


def test_every_command_and_flag_is_documented():
    assert COMMANDS.keys() - set(quoted(section("Commands"))) == set()
    assert set().union(*COMMANDS.values()) - set(re.findall(FLAG, MANUAL)) == set()


def test_every_command_line_uses_flags_that_exist():
    lines = [*quoted(MANUAL), *"".join(blocks("sh") + blocks("console")).splitlines()]
    matches = (re.match(r"(?:\$ )?gpuslice ([a-z][a-z-]+)( [^#|]*|$)", line) for line in lines)
    calls = [match.groups() for match in matches if match and match[1] != "is"]
    assert calls
    for command, rest in calls:
        assert set(re.findall(FLAG, rest)) <= COMMANDS[command], f"{command}{rest}"


def test_the_reference_lists_the_charts_values():
    def paths(values, prefix=""):
        for key, value in values.items():
            yield prefix + key, not (isinstance(value, dict) and value)
            if isinstance(value, dict):
                yield from paths(value, f"{prefix}{key}.")

    is_leaf = dict(paths(yaml.safe_load((CHECKOUT / "manifests" / "values.yaml").read_text())))
    rows = re.findall(r"^\| (`.*?) \|", section("Chart values"), re.MULTILINE)
    listed = set(quoted(" ".join(rows)))
    assert listed - is_leaf.keys() == set()
    covered = tuple(f"{name}." for name in listed)
    assert [p for p, leaf in is_leaf.items() if leaf and not f"{p}.".startswith(covered)] == []
