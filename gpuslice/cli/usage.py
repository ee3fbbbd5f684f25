from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.cli.options import Context, Format, Kubeconfig, ask_cluster

if TYPE_CHECKING:
    from gpuslice.kube.api import Api
    from gpuslice.reports.usage.tallies import History


class Form(StrEnum):
    TEXT = "text"
    JSON = "json"
    YAML = "yaml"
    CSV = "csv"


def usage(
    prometheus: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="A Prometheus that scrapes the agents. Without it, estimate for one namespace.",
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Such as 30d or 2026-03-01. By default, the first data."),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="The same for the end. By default, now.")
    ] = None,
    by: Annotated[
        str,
        typer.Option(
            metavar="WHAT", help="namespace, team, department, workload, model or label:KEY."
        ),
    ] = "namespace",
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Only its pods.")
    ] = None,
    price: Annotated[
        list[str] | None,
        typer.Option(metavar="[MODEL=]PRICE", help="Of one card for one hour. Repeatable."),
    ] = None,
    prices: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A CSV with the columns model and price.")
    ] = None,
    suggestions: Annotated[
        bool, typer.Option("--suggestions", help="List all smaller requests, and not the hours.")
    ] = False,
    match: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LABEL=VALUE", help="Only such series, as of one cluster. Repeatable."
        ),
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds a bearer token for Prometheus.")
    ] = None,
    output: Annotated[
        Form, typer.Option("--output", "-o", help="The form of the answer.")
    ] = Form.TEXT,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Report GPU-hours granted and used, and suggest smaller requests."""
    import asyncio
    import time

    from gpuslice.cli.output import show
    from gpuslice.cli.text.hours import hours_lines, notes_on
    from gpuslice.cli.text.spreadsheet import csv_of
    from gpuslice.domain.errors import UserError
    from gpuslice.domain.text import printable
    from gpuslice.formats.price_list import read_prices
    from gpuslice.kube.prometheus import connect_prometheus
    from gpuslice.reports.own import reading
    from gpuslice.reports.own.tally import GROUPINGS, hours_from
    from gpuslice.reports.usage.hours import Hours, HoursRow, hours_of, label_in
    from gpuslice.reports.usage.period import parse_period
    from gpuslice.reports.usage.rightsizing import Suggestion
    from gpuslice.reports.usage.tallies import parse_matchers, read_history

    period, label = parse_period(since, until, int(time.time())), label_in(by)
    stated, matchers = read_prices(price or (), prices), parse_matchers(match or ())

    async def read(url: str) -> "History":
        async with connect_prometheus(url, token_file) as server:
            return await read_history(server, period, matchers, label)

    async def estimate(api: "Api") -> Hours:
        report = await reading.read_report(api, own := namespace or api.namespace)
        hours = hours_from(report.tally, period, by, own)
        hours.warnings += reading.notes_on(report)
        return hours

    if prometheus is not None:
        hours = hours_of(asyncio.run(read(prometheus)), by, namespace, stated)
    elif stated or suggestions or matchers or token_file or by not in GROUPINGS:
        raise UserError(
            f"without --prometheus, usage only estimates one namespace's hours, by "
            f"{' or '.join(GROUPINGS)}; prices and suggestions need --prometheus too"
        )
    else:
        hours = ask_cluster(estimate, kubeconfig, context)
    if output is not Form.CSV:
        lines = partial(hours_lines, only_suggestions=suggestions, suggests=bool(prometheus))
        show(hours, Format(output.value), lines)
        return
    dated = partial(csv_of, since=hours.since, until=hours.until)
    text = dated(Suggestion, hours.suggestions) if suggestions else dated(HoursRow, hours.rows)
    typer.echo(text, nl=False)
    for note in notes_on(hours):
        typer.echo(f"gpuslice: {printable(note)}", err=True)
