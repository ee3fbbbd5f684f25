import pytest
import yaml


def test_the_printed_scheduler_config(gpuslice):
    config = yaml.safe_load(gpuslice("scheduler-config", "--extender-url", "http://[::1]:99/").out)
    (extender,) = config["extenders"]
    assert (extender["urlPrefix"], extender["ignorable"]) == ("http://[::1]:99", False)
    assert "managedResources" not in extender
    assert config["percentageOfNodesToScore"] == 100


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
