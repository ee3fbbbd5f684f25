"""An object that cannot be read stops no list and no watch, and fails safe."""

import asyncio
import json
from importlib import import_module

import msgspec
import pytest

from gpuslice.domain import names
from gpuslice.domain.gang import PodGroup
from gpuslice.domain.request import RequestError
from gpuslice.kube.devices import DeviceError, inventory_of
from gpuslice.kube.full_pod import LivePod
from gpuslice.kube.gangs import PodGroupObject, pod_group_of
from gpuslice.kube.informer import Informer, decode_page, list_all
from gpuslice.kube.objects import Device, Fields, KubeObject
from gpuslice.kube.pods import demand_of, footprint_on_node
from gpuslice.kube.resources import PODS
from gpuslice.kube.salvage import decode_object, elements, members
from tests.stack import cards
from tests.support.fleet import Fleet

DEEP = b"[" * 2000 + b"]" * 2000
BAD = {
    "deep lists": DEEP,
    "deep objects": b'{"a":' * 2000 + b"1" + b"}" * 2000,
    "a lone surrogate": rb'"\ud800"',
    "not UTF-8": b'"\xff"',
    "a huge float": b"1e999",
    "a huge integer": b"9" * 5000,
    "the wrong type": b'["two"]',
}
each_cause = pytest.mark.parametrize("bad", BAD.values(), ids=BAD)


def text_of(manifest, bad=b""):
    return json.dumps(manifest).encode().replace(b'"BAD"', bad)


def group(name, minimum, version=1):
    metadata = {"name": name, "namespace": "ns", "uid": name, "resourceVersion": str(version)}
    return {"metadata": metadata, "spec": {"minMember": minimum}}


def bound_pod():
    fleet = Fleet()
    fleet.place("ns/a", "node", 0, core=50, memory_gi=8)
    return fleet.pods[0]


class Server:
    """Answers a list with its pages, and the first watch with its lines."""

    def __init__(self, *pages, lines=()):
        self.pages, self.lines, self.lists = pages, list(lines), 0
        self.resumed_at = asyncio.Future()

    async def list_page(self, resource, namespace, query):
        at = int(query.get("continue", 0))
        self.lists += at == 0
        more = str(at + 1) if at + 1 < len(self.pages) else ""
        metadata = text_of({"resourceVersion": "1", "continue": more})
        return b'{"items": [%s], "metadata": %s}' % (b",".join(self.pages[at]), metadata)

    async def stream(self, path, query, **_):
        if not self.lines:
            self.resumed_at.set_result(query["resourceVersion"])
            await asyncio.Future()
        lines, self.lines = self.lines, []
        yield [b'{"type":"%s","object":%s}' % line for line in lines]

    async def feed(self, kind, on_update, on_delete):
        running = asyncio.create_task(Informer(self, PODS, kind, on_update, on_delete).run())
        await asyncio.wait([running, self.resumed_at], timeout=30, return_when="FIRST_COMPLETED")
        assert running.cancel(), running.exception()
        return self.resumed_at.result()


@each_cause
async def test_every_page_is_listed_and_only_the_bad_group_is_unreadable(bad):
    first, second, third = (text_of(group(*it), bad) for it in (("a", 1), ("b", "BAD"), ("c", 3)))
    listed = await list_all(Server([first, second], [third]), PODS, PodGroupObject)
    one, why, three = map(pod_group_of, listed)
    assert (one, three) == (PodGroup(1, frozenset()), PodGroup(3, frozenset()))
    assert why.startswith("PodGroup ns/b cannot be read: ")


@each_cause
async def test_a_watch_reports_a_bad_object_and_its_deletion_and_goes_on_from_there(bad):
    events = [(b"ADDED", "a", "BAD"), (b"DELETED", "a", "BAD"), (b"ADDED", "b", 2)]
    events.append((b"MODIFIED", "b", "BAD"))
    lines = [(it[0], text_of(group(*it[1:], at + 2), bad)) for at, it in enumerate(events)]
    server, seen = Server([], lines=lines), []
    version = await server.feed(
        PodGroupObject, lambda it: seen.append(type(pod_group_of(it))), lambda *it: seen.append(it)
    )
    assert seen == [str, ("ns/a", "a"), PodGroup, str]
    assert (version, server.lists) == ("5", 1)


async def test_a_pod_for_which_a_handler_raises_still_counts_on_its_node():
    footprints = {}

    def count(pod):
        int(pod.metadata.labels.get("index", "0"))
        footprints[pod.metadata.name] = footprint_on_node(pod)

    def forget(key, uid):
        raise KeyError(key)

    odd, plain = bound_pod(), bound_pod()
    odd["metadata"] |= {"name": "odd", "labels": {"index": "two"}}
    lines = [(b"DELETED", text_of(odd)), (b"ADDED", text_of(plain))]
    await Server([text_of(odd)], lines=lines).feed(LivePod, count, forget)
    assert footprints["odd"].node == "node" and "ValueError" in footprints["odd"].fault
    assert footprints["a"].shares and not footprints["a"].fault


async def test_a_handler_that_always_raises_is_given_every_object():
    tried = []

    def fail(item):
        tried.append(item.metadata.name)
        raise RecursionError

    await Server([text_of(group(name, 1)) for name in "ab"]).feed(KubeObject, fail, print)
    assert tried == ["a", "a", "b", "b"]


@each_cause
def test_a_field_that_we_do_not_read_does_not_matter(bad):
    pod = bound_pod()
    whole = decode_object(text_of(pod), LivePod)
    pod["metadata"]["managedFields"] = [{"fieldsV1": "BAD"}]
    pod["spec"]["x"] = pod["x"] = "BAD"
    assert decode_object(text_of(pod, bad), LivePod) == whole


@each_cause
def test_a_pod_that_loses_a_field_closes_its_node_or_is_refused(bad):
    manifest = bound_pod()
    manifest["spec"]["containers"][0]["resources"] = "BAD"
    pod = decode_object(text_of(manifest, bad), LivePod)
    footprint = footprint_on_node(pod)
    assert footprint.node == "node" and "spec.containers" in footprint.fault
    with pytest.raises(RequestError, match="cannot be read"):
        demand_of(pod)


def test_one_bad_annotation_takes_no_other_with_it():
    manifest = bound_pod()
    manifest["metadata"]["annotations"]["note"] = "BAD"
    metadata = decode_object(text_of(manifest, rb'"\udc00"'), KubeObject).metadata
    assert list(metadata.annotations) == [names.ALLOCATION]
    assert metadata.unreadable.startswith("metadata.annotations.note: ")


@each_cause
def test_a_bad_device_is_no_inventory(bad):
    fleet = Fleet()
    fleet.add_node("node", cards("node", 80))
    fleet.devices[0]["spec"]["devices"][0]["minor"] = "BAD"
    with pytest.raises(DeviceError, match="malformed"):
        inventory_of(decode_object(text_of(fleet.devices[0], bad), Device))


def test_no_depth_passes_the_list_and_then_overflows_the_stack():
    def read_lower_down(item, frames):
        return read_lower_down(item, frames - 1) if frames else pod_group_of(item)

    manifest = group("a", 1)
    manifest["spec"]["x"] = "BAD"
    texts = (text_of(manifest, b"[" * depth + b"]" * depth) for depth in range(800, 1050, 5))
    results = {read_lower_down(decode_object(it, PodGroupObject), 50) for it in texts}
    assert all("nested too deeply" in it for it in results - {PodGroup(1, frozenset())})
    assert len(results) > 1


def test_text_is_cut_only_at_its_own_commas():
    text = rb' { "a,\"]" : [1, {"b": "}\\"}], "c": {}, "d": "[,"} '
    assert members(text) == {'a,"]': rb'[1, {"b": "}\\"}]', "c": b"{}", "d": b'"[,"'}
    assert (elements(b"[ ]"), elements(b"[[1,2], 3]")) == ([], [b"[1,2]", b"3"])


@pytest.mark.parametrize("body", [b"", b"<html>", b'{"metadata":{},"items":[{"x":' + DEEP])
def test_a_reply_that_is_cut_short_is_not_taken_for_a_shorter_list(body):
    with pytest.raises(msgspec.DecodeError):
        decode_page(body, KubeObject)


def test_every_shape_can_lose_any_of_its_fields():
    def spoilt(shape):
        fields = msgspec.inspect.type_info(shape).fields
        return {it.encode_name: inside(it.type) for it in fields} | {"x": "BAD"}

    def inside(info):
        shapes = [it.cls for it in getattr(info, "types", [info]) if hasattr(it, "cls")]
        return spoilt(shapes[0]) if shapes and issubclass(shapes[0], Fields) else "BAD"

    def kinds_under(kind):
        return [kind, *(it for each in kind.__subclasses__() for it in kinds_under(each))]

    for package in ("gpuslice_extender", "gpuslice_extender.webhook", "gpuslice_reconciler"):
        import_module(f"{package}.service")
    import_module("gpuslice_nodeagent.agent")
    import_module("gpuslice.reports.doctor.diagnosis")
    for kind in kinds_under(KubeObject):
        assert decode_object(text_of(spoilt(kind), DEEP), kind).metadata.unreadable
