"""Checks as text: a line for each, then its findings."""

from collections.abc import Iterator

from gpuslice.cli.output import Screen
from gpuslice.reports.base import counted
from gpuslice.reports.findings import Check, Severity, count

MAX_FINDINGS_SHOWN = 10


def check_lines(checks: list[Check], screen: Screen) -> Iterator[str]:
    for check in checks:
        label, colour = "ok", "green"
        if check.findings:
            label, colour = (
                ("FAULT", "red") if count([check], Severity.FAULT) else ("warn", "yellow")
            )
        yield f"{screen.text(f'{label:<5}', colour, bold=True)} {check.name:<13}{check.subject}"
        worst_first = sorted(check.findings, key=lambda each: each.severity is Severity.WARNING)
        for finding in worst_first[:MAX_FINDINGS_SHOWN]:
            yield from screen.wrap(finding.problem, "      - ")
            yield from screen.wrap(finding.fix, "        Fix: ")
        if len(worst_first) > MAX_FINDINGS_SHOWN:
            yield f"      - and {len(worst_first) - MAX_FINDINGS_SHOWN:,} more; see -o yaml"
    yield ""
    yield ", ".join(counted(count(checks, each), each.value) for each in reversed(Severity))
