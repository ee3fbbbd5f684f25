import pytest

from gpuslice.scheduling.packing.columns import Columns


@pytest.mark.parametrize("count", [0, 5, 2_000])
def test_few_names_and_many_find_their_columns_as_nodes_come_and_go(count):
    columns, names = Columns(), [f"n{at}" for at in range(count)]
    expected = {name: columns.assign(name) for name in names}
    assert columns(names).tolist() == [*expected.values()]
    for name in names[::3]:
        columns.release(name)
        expected[name] = 0
    expected |= {"new": columns.assign("new"), "unknown": 0}
    assert columns([*expected]).tolist() == [*expected.values()]
