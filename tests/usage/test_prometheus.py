"""`gpuslice usage`, the dashboard and the alerts, against a real Prometheus."""

import csv
import io
import json

import httpx
import pytest
import yaml

from gpuslice.domain.quantity import GI
from gpuslice.domain.resize import Wish, as_bound
from gpuslice.kube.objects import Pod
from gpuslice.kube.pods import allocation_of
from gpuslice.kube.resizes import condition_of
from gpuslice.reports.usage.period import timestamp
from tests.build import decode
from tests.install.chart import CHART
from tests.support.metered import MeteredNode, bound_pod
from tests.support.prometheus import prometheus_with, promtool, scraped
from tests.usage import story
from tests.usage.story import at

HOURS = ("granted", "used", "memory", "idle", "unmeasured")


@pytest.fixture(scope="session")
def prometheus(tmp_path_factory):
    with prometheus_with(story.lines(), tmp_path_factory.mktemp("prometheus")) as url:
        yield url


@pytest.fixture
def usage(gpuslice, prometheus, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def run(*flags, since=0, until=story.MINUTES):
        period = f"--since={timestamp(at(since))}", f"--until={timestamp(at(until))}"
        return gpuslice("usage", f"--prometheus={prometheus}", *period, *flags)

    return run


@pytest.fixture
def report(usage):
    def run(*flags, **period):
        result = usage("-o", "json", *flags, **period)
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


def hours(row):
    return pytest.approx([row[f"{name}GpuHours"] for name in HOURS], abs=2e-4)


def by_name(report):
    return {row["name"]: hours(row) for row in report["rows"]}


def gaps(report):
    return [(gap["node"], gap["start"][11:16], gap["end"][11:16]) for gap in report["gaps"]]


EXPECTED = {
    # Four hours, of which the agent missed a half. Prometheus's own outage loses nothing.
    "lab": [4, 0, 0.35, 3.5, 0.5],
    "ml": [4.8, 1.2, 1.3, 0, 0],
    # Half an hour and 36 seconds, of pods and a node that are long gone.
    "batch": [0.51, 0.505, 0.505, 0, 0],
    "edge": [10 / 6, 10 / 6, 1 / 3, 0, 0],
}


def test_hours_are_exact_across_restarts_outages_and_two_jobs(report):
    whole = report()

    assert by_name(whole) == EXPECTED
    assert [row["pods"] for row in whole["rows"]] == [2, 1, 1, 2]
    assert hours(whole["total"]) == [sum(column) for column in zip(*EXPECTED.values(), strict=True)]


def test_a_job_that_renames_our_labels_is_enough(report):
    rows = report("--match=job=other", until=220)["rows"]
    assert rows == report(until=220)["rows"]
    assert {row["name"] for row in rows} == EXPECTED.keys()


def test_a_day_that_ends_within_the_story_changes_nothing(report):
    assert by_name(report(since=-3000, until=1440 + 65)) == EXPECTED


@pytest.mark.parametrize("cut", [45.5, 70.9, 101, 131])
def test_periods_that_meet_add_up(report, cut):
    parts = [row for it in (report(until=cut), report(since=cut)) for row in it["rows"]]
    for name, (granted, used, *_) in EXPECTED.items():
        rows = [row for row in parts if row["name"] == name]
        assert sum(row["usedGpuHours"] for row in rows) == pytest.approx(used, abs=2e-4)
        assert sum(row["grantedGpuHours"] for row in rows) == pytest.approx(granted, abs=2e-4)


@pytest.mark.parametrize("end", [story.MINUTES + 0.7, 20 * 1440 + 2, 1440 + 1])
def test_with_no_start_it_begins_at_the_first_data(gpuslice, prometheus, end):
    flags = "usage", f"--prometheus={prometheus}", f"--until={timestamp(at(end))}"
    whole = json.loads(gpuslice(*flags, "-o", "json").out)
    assert (whole["since"], whole["sinceFirstData"]) == (timestamp(at(0)), True)
    assert by_name(whole) == EXPECTED
    assert timestamp(at(0)) not in [gap["start"] for gap in whole["gaps"]]


def test_text_and_csv_say_where_the_first_data_is(gpuslice, prometheus, usage):
    since, until = timestamp(at(0)), timestamp(at(60))
    flags = "usage", f"--prometheus={prometheus}", f"--until={until}"
    assert f"from {since}, the first data in Prometheus, to {until}" in gpuslice(*flags).said
    rows = csv.DictReader(io.StringIO(gpuslice(*flags, "-o", "csv").out))
    assert {(row["since"], row["until"]) for row in rows} == {(since, until)}
    assert "first data" not in usage().said
    assert "has nothing from gpuslice's agents" in gpuslice(*flags, "--match=job=none").err


def test_a_label_that_is_not_exported_is_named(report):
    assert "monitoring.podLabels" in report("--by=label:customer")["warnings"][0]


def test_untraced_memory_withholds_a_suggestion(gpuslice, tmp_path):
    node, lines = MeteredNode("a"), []
    for minute in range(0, 81, 2):
        node.read(at(minute), (story.NOTEBOOK, 5, 1), untraced_bytes=60 * GI * (10 < minute < 20))
        lines += scraped(node.collector.collect(), at(minute), {"job": "chart"})
    with prometheus_with(lines, tmp_path) as url:
        period = "--since=80m", f"--until={timestamp(at(80))}"
        said = gpuslice("usage", f"--prometheus={url}", *period).said
    assert "No smaller request is suggested. ! no smaller request is suggested for lab/Pod" in said


def test_a_rare_peak_goes_under_a_limit_and_a_resize_is_billed_from_then_on(gpuslice, tmp_path):
    node, lines = MeteredNode("a"), []
    first = bound_pod("ml/p", "a", 10, 80, start=at(0))
    half = as_bound(allocation_of(decode(first, Pod))).granting(Wish(memory_bytes=40 * GI))
    later = first | {"status": first["status"] | {"conditions": [condition_of(half.confirmed())]}}
    for minute in range(0, 123, 2):
        node.read(at(minute), (first if minute <= 60 else later, 5, 30 if minute == 30 else 10))
        lines += scraped(node.collector.collect(), at(minute), {"job": "chart"})
    with prometheus_with(lines, tmp_path) as url:
        period = "--since=122m", f"--until={timestamp(at(122))}"
        said = gpuslice("usage", f"--prometheus={url}", *period).said
    assert "ml 1 1.50 " in said and "10% 40Gi 5% 30Gi 10% 12Gi 36Gi" in said


def test_gaps_are_reported_but_not_a_node_that_came_and_went(report):
    assert gaps(report()) == [
        ("d", "03:25", "04:00"),
        (None, "02:45", "03:05"),
        ("a", "01:45", "02:05"),
    ]
    assert gaps(report(since=-60, until=60)) == [(None, "23:00", "23:55")]


def test_a_period_that_begins_in_a_gap_has_no_use_from_before_it(report):
    assert by_name(report(since=180))["ml"] == [1.2, 0.25, 0.325 * 5 / 6, 0, 0.2]


def test_hours_are_grouped_and_priced(report):
    assert by_name(report("--by=label:team")) == {
        "007": EXPECTED["ml"],
        "1e5": EXPECTED["lab"],
        "2024-01": [0.5, 0.5, 0.5, 0, 0],
        "": [10 / 6 + 0.01, 10 / 6 + 0.005, 1 / 3 + 0.005, 0, 0],
    }
    assert list(by_name(report("--by=workload", "-n", "ml"))) == ["ml/Deployment/chat"]
    priced = report("--by=model", "--price=h100=3", "--price=0.6", "--price=B200=9")
    assert [(it["name"], it["cost"], it["idleCost"]) for it in priced["rows"]] == [
        ("H100", 26.4, 10.5),
        ("T4", 1.31, 0),
    ]
    assert priced["warnings"] == ["the price for B200 fits no card that was granted"]


def test_smaller_requests_are_suggested_from_peaks(report):
    whole = report()
    assert [
        (it["workload"], it["suggestedCore"], it["suggestedMemoryBytes"] / GI, it["savedGpuHours"])
        for it in whole["suggestions"]
    ] == [("Pod/notebook", 5, 10, 3.5), ("Deployment/chat", 25, 20, 2.8)]
    assert whole["cardsFreed"] == {"H100": 2}


def test_the_text_has_hours_suggestions_and_gaps(usage):
    said = usage("--price=2").said
    assert "lab 1 4.00 0.00 0.35 3.50 0.50 4.00 8.00 7.00" in said
    assert "ml/Deployment/chat main H100 60% 40Gi 20% 16Gi 25% 20Gi - 2.80" in said
    assert "6.30 GPU-hours, which cost 12.60" in said
    assert "would free 2 cards (2 H100)" in said
    assert "no data from any node for 20m" in said
    assert "GRANTED" not in usage("--suggestions").out
    assert "No slice was granted" in usage("-n", "nobody").out


def test_the_csv_keeps_names_as_text_and_gaps_out_of_the_table(usage):
    result = usage("--by=label:team", "-o", "csv")
    rows = list(csv.DictReader(io.StringIO(result.out)))
    assert [row["name"] for row in rows] == ["'007", "'1e5", "", "'2024-01"]
    assert (rows[1]["unmeasuredGpuHours"], rows[1]["cost"]) == ("0.5", "")
    assert "no data from d for 35m" in result.err
    suggested = csv.DictReader(io.StringIO(usage("--suggestions", "-o", "csv").out))
    assert [row["suggestedCore"] for row in suggested] == ["5", "25"]


def test_no_data_or_no_price_is_an_error(usage, gpuslice, prometheus):
    assert "has nothing from gpuslice's agents" in usage(since=-600, until=-60).err
    assert "has nothing from" in usage('--match=job=chart"} or {job="\\').err
    assert "T4 has no price" in usage("--price=H100=3").err
    wrong = gpuslice("usage", f"--prometheus={prometheus}/api/v1")
    assert wrong.code == 1
    assert wrong.err.endswith("answered 404: give the address that comes before /api/v1\n")


def test_every_dashboard_query_has_an_answer(prometheus):
    def ask(expression):
        query = {"query": expression, "time": at(story.MINUTES)}
        reply = httpx.get(f"{prometheus}/api/v1/query", params=query, trust_env=False).json()
        assert reply["status"] == "success", reply
        assert reply["data"]["result"], expression
        return reply["data"]["result"]

    shown = {}
    for panel in json.loads((CHART / "files" / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            for series in ask(target["expr"]):
                legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
                name = legend.format(**{"model": ""} | series["metric"])
                shown.setdefault(panel["title"], {})[name] = float(series["value"][1])

    assert shown["Memory granted and used"] == {
        "granted": 160 * GI,
        "used": 34 * GI,
        "unmanaged": 0,
        "untraced": 0,
    }
    assert shown["Teams against their min (over 100% is borrowed)"] == {"red koordinator.sh/gpu": 2}
    assert shown["Teams against their max"] == {"red koordinator.sh/gpu": 0.5}
    assert shown["GPUs granted, by namespace"] == {"lab": 1, "ml": 1.2}
    assert shown["GPUs of compute used, by namespace"] == pytest.approx({"lab": 0, "ml": 0.3})
    assert shown["GPUs in idle slices, by namespace"] == {"lab": 1}
    assert shown["Slices idle for longest"] == {"lab/notebook": 110 * 60}


SLICE = '{namespace="lab",pod="notebook"}'
# Each series in good health, as promtool writes 30 minutes of it.
HEALTHY = {
    "extender_active": "1x30",
    'extender_binds_total{result="bound"}': "0+20x30",
    'extender_binds_total{result="failed"}': "0+1x30",
    "cluster_closed_nodes": "0x30",
    "extender_part_bound_gangs": "0x25 1x5",
    'gpu_healthy{node="a",uuid="GPU-1"}': "1x30",
    "agent_refusals_total": "3x30",
    "certificate_expiry_seconds": "86400x30",
    'agent_metering{node="a"}': "1x30",
    f"container_idle_seconds{SLICE}": "3600+60x30",
    f"container_granted_gpus{SLICE}": "1x30",
}
FAULTS = {
    "GpusliceNotScheduling": ("extender_active", "0x30"),
    "GpusliceBindsFailing": ('extender_binds_total{result="failed"}', "0+5x30"),
    "GpusliceNodeClosed": ("cluster_closed_nodes", "1x30"),
    "GpusliceGangPartBound": ("extender_part_bound_gangs", "1x30"),
    "GpusliceCardUnhealthy": ('gpu_healthy{node="a",uuid="GPU-1"}', "0x30"),
    "GpusliceHandOverRefused": ("agent_refusals_total", "3x25 4x5"),
    "GpusliceCertificateExpiring": ("certificate_expiry_seconds", "7200x30"),
    "GpusliceMeterStalled": ('agent_metering{node="a"}', "0x30"),
    "GpusliceSliceIdle": (f"container_idle_seconds{SLICE}", "86000+60x30"),
}


def test_each_alert_fires_for_its_own_fault_alone(tmp_path):
    def case(series, *firing):
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": f"gpuslice_{k}", "values": v} for k, v in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "30m", "exp_samples": samples}],
        }

    rules = CHART / "files" / "alerts.yaml"
    (group,) = yaml.safe_load(rules.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(FAULTS)
    cases = [case(HEALTHY), *(case(HEALTHY | dict([it]), name) for name, it in FAULTS.items())]
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(rules)], "tests": cases}))

    promtool("check", "rules", rules)
    promtool("test", "rules", tmp_path / "test.json")
