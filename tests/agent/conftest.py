import pytest

from tests.agent.standin import StandIn


@pytest.fixture(scope="session")
def compiled_nvml(tmp_path_factory: pytest.TempPathFactory) -> StandIn:
    return StandIn(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def nvml(compiled_nvml: StandIn) -> StandIn:
    """The library that pynvml loads, with no cards yet."""
    compiled_nvml.reset()
    return compiled_nvml
