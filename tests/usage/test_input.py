"""What `gpuslice usage` refuses, and how it tells of a Prometheus that refuses it."""

import csv
import io
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpuslice.cli.text.spreadsheet import csv_of
from gpuslice.domain.duration import readable_duration
from gpuslice.domain.errors import UserError
from gpuslice.domain.prices import price_of
from gpuslice.formats.price_list import read_prices
from gpuslice.reports.usage.metering import UnreadNode
from gpuslice.reports.usage.period import Period, parse_period
from gpuslice.sim.cluster import free_port


@pytest.fixture
def server():
    """Gives every query the same `answer`, and keeps the credentials that it was sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.credentials.add(self.headers["Authorization"])
            status, body = self.server.answer
            self.send_response(status)
            self.send_header("Location", "/login?secret")
            # The first refusal ends the command's other queries.
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body.encode())

        def log_message(self, *_):
            """Standard error is the command's."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.credentials, running.answer = set(), (401, "")
        running.host = f"127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


def error_of(result):
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    return result.err


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--prometheus=localhost:9090", "--prometheus is not a URL"),
        ("--prometheus=http://127.0.0.1:port", "--prometheus is not a URL"),
        ("--prometheus=http://127.0.0.1:9/graph?g0.expr=up", "--prometheus is not a URL"),
        ("--since=30", "--since: '30' is neither a length of time"),
        ("--since=-1d", "--since: '-1d' is neither"),
        ("--since=0s", "at least 5m"),
        ("--since=2999-01-01", "at least 5m"),
        ("--since=999999999w", "at most 400d"),
        ("--until=999999999w", "after 1970"),
        ("--until=2026-02-30", "--until: '2026-02-30' is neither"),
        ("--price=-1", "--price: '-1' is not a price"),
        ("--price=H100=nan", "is not a price"),
        ("--price=2,500", "could be 2500 or 2.5000"),
        ("--prices=absent", "cannot read absent: No such file"),
        ("--price==2", "is not a price"),
        ("--by=user", "--by: 'user' is not namespace, team, department, workload, model or label"),
        ('--by=label:a"}', "is not namespace"),
        ("--match=a-b=c", "--match: 'a-b=c' is not LABEL=VALUE"),
        ("--token-file=absent", "cannot read absent: No such file"),
    ],
)
def test_bad_input_is_named_before_anything_is_asked(gpuslice, server, flag, cause):
    assert cause in error_of(gpuslice("usage", f"--prometheus=http://{server.host}", flag))
    assert server.credentials == set()


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (401, "", "answered 401: pass --token-file"),
        (302, "", "answered 302: it redirects to /login\n"),
        (200, "<html>", "not an answer of Prometheus's query API"),
        (422, json.dumps({"status": "error", "error": "too many samples"}), "too many samples"),
        (502, "bad\ngateway\x1b[2J", r"answered 502: bad\ngateway\x1b[2J"),
    ],
)
def test_a_refusal_is_named_and_the_password_is_not(gpuslice, server, status, body, cause):
    server.answer = status, body
    said = error_of(gpuslice("usage", f"--prometheus=http://me:secret@{server.host}"))
    assert cause in said
    assert "secret" not in said
    assert server.credentials == {"Basic bWU6c2VjcmV0"}


def test_a_token_is_sent_and_a_closed_port_is_named(gpuslice, server, tmp_path):
    (token := tmp_path / "token").write_text("abc\n")
    error_of(gpuslice("usage", f"--prometheus=http://{server.host}", f"--token-file={token}"))
    assert server.credentials == {"Bearer abc"}
    closed = f"http://127.0.0.1:{free_port()}"
    said = error_of(gpuslice("usage", f"--prometheus={closed}"))
    assert f"no answer from Prometheus at {closed}: Cannot connect" in said


def test_periods_and_lengths_of_time():
    now = 1_772_323_200
    assert parse_period("1d12h", None, now) == Period(now - 129_600, now)
    assert parse_period("1h", "1w", now) == Period(now - 608_400, now - 604_800)
    assert parse_period("2026-02-28", "2027-01-01", now) == Period(now - 86_400, now)
    assert [*map(readable_duration, (0, 59, 3601, 90_061))] == ["0s", "59s", "1h", "1d1h"]


def test_the_closest_model_sets_the_price():
    prices = read_prices(["A100=2", "a100-80gb=3", "SXM4=4", "1"])
    models = "A100-PCIE-40GB", "A100-PCIE-80GB", "A10"
    assert [price_of(model, prices) for model in models] == [2, 3, 1]
    with pytest.raises(UserError, match="A100 and SXM4 fit A100-SXM4-40GB"):
        price_of("A100-SXM4-40GB", prices)
    with pytest.raises(UserError, match="two prices for T4"):
        read_prices(["T4=1", "t4=2"])


def cells(*names):
    text = csv_of(UnreadNode, [UnreadNode(name=name, reason="") for name in names])
    return [row["name"] for row in csv.DictReader(io.StringIO(text, newline=""))]


def test_a_spreadsheet_takes_every_name_for_text():
    risky = "=1+1", "+1", "-1", "@a", " =1", "1e5", "007", "2024-01", "mar-1", "dez2024", "TRUE"
    assert cells(*risky) == [f"'{name}" for name in risky]
    plain = "ml", "H100", "T4", "A100-SXM4-80GB", "ml/Job/x-1", 'a,"b"', ""
    assert cells(*plain) == list(plain)
    assert cells("a;=1", "a\n=1", "\t=1") == [r"a\x3b=1", r"a\n=1", r"'\t=1"]
