"""Checks as text: each finding with its fix, or one line that says what holds."""

from collections.abc import Iterator

from gpuslice.cli.output import Screen
from gpuslice.reports.base import counted
from gpuslice.reports.doctor.findings import Check, Severity, count

MAX_FINDINGS_SHOWN = 10
_LABELS = {Severity.FAULT: ("FAULT", "red"), Severity.WARNING: ("warn", "yellow")}
_INDENT = " " * 19


def check_lines(checks: list[Check], screen: Screen) -> Iterator[str]:
    def entry(label: str, colour: str, name: str, text: str) -> list[str]:
        first, *rest = screen.wrap(text, f"{label:<6}{name:<13}")
        return [screen.text(label, colour, bold=True) + first.removeprefix(label), *rest]

    for check in checks:
        # The subject says what holds when all is well, so it is not shown beside a finding.
        if not check.findings:
            yield from entry("ok", "green", check.name, check.subject)
        worst_first = sorted(check.findings, key=lambda each: each.severity is Severity.WARNING)
        for finding in worst_first[:MAX_FINDINGS_SHOWN]:
            yield from entry(*_LABELS[finding.severity], check.name, finding.problem)
            yield from screen.wrap(finding.fix, f"{_INDENT}Fix: ")
        if rest := worst_first[MAX_FINDINGS_SHOWN:]:
            yield f"{_INDENT}And {len(rest):,} more. To see all, add -o yaml."
    found = [counted(number, kind) for kind in _LABELS if (number := count(checks, kind))]
    yield ""
    yield f"Found {' and '.join(found) or 'no problem'}."
