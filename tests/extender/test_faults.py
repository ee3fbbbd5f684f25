"""The extender when the API server misbehaves."""

import threading

import pytest

from tests.proxy import Fault
from tests.stack import allocated
from tests.support.cluster import PODS
from tests.support.wait import eventually


@pytest.fixture
def extender(stack, proxy):
    stack.add_gpu_node("n", 16)
    return stack.start_extender(kubeconfig=proxy.kubeconfig)


def test_a_failed_bind_releases_its_slice(stack, proxy, extender):
    pod = stack.submit("a", gpu=100)
    for status in (403, 429, 500, 504):
        proxy.faults.append(Fault("/binding", status=status))
        assert "injected" in stack.bind(pod, "n")
        eventually(lambda: stack.fits("n", gpu=100), 5)
    assert stack.bind(pod, "n") == ""


def test_a_bind_whose_reply_is_lost_keeps_its_slice(stack, proxy, extender):
    proxy.watches_cut = True
    proxy.faults.append(Fault("/binding", lose_reply=True))
    assert "not known" in stack.bind(stack.submit("a", gpu=100), "n")
    assert allocated(stack.pod("a"))
    eventually(lambda: sum(line.endswith("/pods/a") for line in proxy.requests) == 2)
    assert "no longer fits" in stack.bind(stack.submit("b", gpu=100), "n")


def test_a_binding_that_arrives_after_we_gave_up_is_void(stack, proxy, extender):
    proxy.faults.append(Fault("/binding", deliver_late=3))
    assert "not known" in stack.bind(stack.submit("a", gpu=100), "n")
    eventually(lambda: stack.fits("n", gpu=100))
    assert stack.bind(stack.submit("b", gpu=100), "n") == ""
    assert eventually(lambda: proxy.late_statuses) == [409]
    assert "nodeName" not in stack.pod("a")["spec"]


def test_a_pod_edited_after_filter_still_binds_and_a_replaced_one_does_not(stack, extender):
    edited, replaced = stack.submit("edited", gpu=50), stack.submit("replaced", gpu=50)
    for pod in (edited, replaced):
        assert stack.filter(pod, "n")["NodeNames"] == ["n"]
    stack.admin.patch(f"{PODS}/edited", {"metadata": {"labels": {"new": "label"}}})
    stack.delete("replaced")
    stack.submit("replaced", gpu=100)
    assert stack.bind(edited, "n") == ""
    assert "gone" in stack.bind(replaced, "n")
    assert stack.fits("n", gpu=50)


def test_a_dead_pod_blocks_nothing(stack, extender):
    for name, end in (
        ("abc", stack.delete),
        ("abc-123", lambda name: stack.finish(name, "Failed")),
    ):
        assert stack.bind(stack.submit(name, gpu=100), "n") == ""
        assert not stack.fits("n", gpu=1)
        end(name)
        eventually(lambda: stack.fits("n", gpu=100), 5)


def test_a_relist_notices_deletions_and_replacements(stack, proxy, extender):
    for name in ("gone", "replaced"):
        assert stack.bind(stack.submit(name, gpu=50), "n") == ""
    stack.add_gpu_node("marker", 16)
    eventually(lambda: stack.fits("marker", gpu=1))
    proxy.watches_cut = True
    stack.delete("gone")
    stack.delete("replaced")
    again = stack.submit("replaced", gpu=50)
    assert not stack.fits("n", gpu=1)
    proxy.faults += [Fault("/pods?watch", 2, status=429), Fault("/pods?watch", status=410)]
    proxy.watches_cut = False
    eventually(lambda: stack.fits("n", gpu=100), 30)
    assert sum("/pods?limit" in line for line in proxy.requests) == 2
    assert stack.bind(again, "n") == ""
    assert not stack.fits("n", gpu=51)


def test_a_pod_whose_whole_life_the_watch_missed_leaks_nothing(stack, proxy, extender):
    proxy.watches_cut = True
    assert stack.bind(stack.submit("brief", gpu=100), "n") == ""
    stack.delete("brief")
    eventually(lambda: stack.fits("n", gpu=100), 25)


def test_watches_survive_an_api_server_restart(stack):
    stack.add_gpu_node("n", 16)
    stack.start_extender()
    assert stack.bind(stack.submit("a", gpu=100), "n") == ""
    stack.plane.restart_api_server()
    stack.delete("a")
    eventually(lambda: stack.fits("n", gpu=100))


def test_sigterm_lets_a_bind_in_flight_finish(stack, proxy, extender):
    pod, errors = stack.submit("a", gpu=100), []
    proxy.latency = 1
    binding = threading.Thread(target=lambda: errors.append(stack.bind(pod, "n")))
    binding.start()
    eventually(lambda: proxy.writes("/binding"))
    assert extender.stop(grace=10) == 0
    binding.join()
    assert errors == [""]
