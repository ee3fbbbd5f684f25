"""What `doctor` finds."""

from enum import StrEnum

from gpuslice.reports.base import Report


class Severity(StrEnum):
    WARNING = "warning"
    FAULT = "fault"


class Finding(Report, kw_only=True):
    severity: Severity
    problem: str
    fix: str


class Check(Report, kw_only=True):
    name: str
    # What holds if there is no finding.
    subject: str
    findings: list[Finding]


def fault(problem: str, fix: str) -> Finding:
    return Finding(severity=Severity.FAULT, problem=problem, fix=fix)


def warning(problem: str, fix: str) -> Finding:
    return Finding(severity=Severity.WARNING, problem=problem, fix=fix)


def count(checks: list[Check], severity: Severity) -> int:
    return sum(each.severity is severity for check in checks for each in check.findings)
