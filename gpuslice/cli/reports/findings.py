"""What `doctor` finds, and how it is shown."""

from collections.abc import Iterator
from enum import StrEnum

from gpuslice.cli.reports.output import Report, Screen, counted

MAX_FINDINGS_SHOWN = 10


class Severity(StrEnum):
    WARNING = "warning"
    FAULT = "fault"


class Finding(Report, kw_only=True):
    severity: Severity
    problem: str
    fix: str


class Check(Report, kw_only=True):
    name: str
    # What the check covers.
    subject: str
    findings: list[Finding]


def fault(problem: str, fix: str) -> Finding:
    return Finding(severity=Severity.FAULT, problem=problem, fix=fix)


def warning(problem: str, fix: str) -> Finding:
    return Finding(severity=Severity.WARNING, problem=problem, fix=fix)


def count(checks: list[Check], severity: Severity) -> int:
    return sum(each.severity is severity for check in checks for each in check.findings)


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
