import pytest
import yaml


def test_the_printed_scheduler_config(gpuslice):
    config = yaml.safe_load(gpuslice("scheduler-config", "--extender-url", "http://[::1]:99/").out)
    required, advisory = config["extenders"]
    assert (required["urlPrefix"], required["ignorable"]) == ("http://[::1]:99", False)
    assert {"name": "koordinator.sh/gpu.shared"} in required["managedResources"]
    assert [key for key in advisory if key.endswith("Verb")] == ["prioritizeVerb"]
    assert advisory["ignorable"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["scheduler-config", "--extender-url", "localhost:8888"], "is not a URL"),
        (["scheduler-config", "--extender-url", "http://a:b"], "is not a URL"),
        (["scheduler-config", "--extender-url", "http://a\nb: c"], "is not a URL"),
        (["scheduler-config", "--extender-url", "https://a"], "mutual TLS"),
        (["extender", "--listen", "8888"], "is not HOST:PORT"),
        (["extender", "--listen", "localhost:99999"], "is not HOST:PORT"),
        (["extender", "--scheduler-lease", "name"], "is not NAMESPACE/NAME"),
        (["reconciler", "--config-map", "a/../b"], "is not NAMESPACE/NAME"),
        (["explain"], "either"),
    ],
)
def test_a_bad_flag_is_one_clear_line(gpuslice, arguments, cause):
    result = gpuslice(*arguments)
    assert (result.code, result.err.count("\n")) == (1, 1)
    assert cause in result.err
