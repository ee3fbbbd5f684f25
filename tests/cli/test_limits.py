"""What `status` and `doctor` say of the means that each node uses."""

import json

from gpuslice.domain.inventory import SIMULATED_NOTE, Control, Enforcement
from tests.stack import cards

OLD = "a driver before 615 has no memory limits"
NOTHING = f"{OLD}, and pod gpuslice/library cannot pull HAMi-core's image"


def test_each_node_names_its_means_and_why_it_has_no_better(cluster, gpuslice):
    def publish(name, provider, memory, note):
        limits = Enforcement(provider=provider, memory=memory, compute=Control.WATCHED, note=note)
        cluster.publish(name, cards(name, 16), by_agent=True, enforcement=limits)

    def check():
        checks = json.loads(gpuslice("doctor", "--output=json").out)
        return next(it for it in checks if it["name"] == "limits")

    for name in "abc":
        cluster.add_gpu_node(name, 16, by_agent=True)
    publish("a", "driver", Control.ENFORCED, "")
    publish("b", "hami-core", Control.ENFORCED, OLD)
    publish("c", "none", Control.WATCHED, SIMULATED_NOTE)
    assert (check()["findings"], check()["subject"].split(". ")) == (
        [],
        [
            "On a, memory limits are enforced by the driver",
            f"On b, memory limits are enforced by HAMi-core ({OLD})",
            f"On c, memory limits are not enforced ({SIMULATED_NOTE}).",
        ],
    )

    publish("c", "none", Control.WATCHED, NOTHING)
    (finding,) = check()["findings"]
    assert finding["problem"] == f"On c, memory limits are not enforced ({NOTHING})."
    said = gpuslice("status").said
    assert "a (memory limits are enforced by the driver, compute limits are watched) gpu" in said
    assert f"compute limits are watched) The driver does not enforce them, as {OLD}." in said
    assert f"not enforced) Nothing refuses memory past a slice, as {NOTHING}." in said
