"""DRA's objects, with the attributes that NVIDIA's driver gives its devices."""

API = "/apis/resource.k8s.io/v1"
NVIDIA, NETWORK = "gpu.nvidia.com", "nic.example.com"


def _object(kind, name, spec):
    metadata = {"name": name}
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}


def _selectors(expression):
    return {"selectors": [{"cel": {"expression": expression}}]} if expression else {}


def device(name, **attributes):
    kinds = {str: "string", int: "int", bool: "bool"}
    return {"name": name, "attributes": {k: {kinds[type(v)]: v} for k, v in attributes.items()}}


def resource_slice(node, driver, *devices, generation=1):
    pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": list(devices)}
    return _object("ResourceSlice", f"{node}-{driver}", spec)


def device_class(driver):
    return _object("DeviceClass", driver, _selectors(f"device.driver == '{driver}'"))


def request(where="", of=NETWORK, name="r", **details):
    return {"name": name, "exactly": {"deviceClassName": of, **_selectors(where), **details}}


def claim(name, *requests):
    return _object("ResourceClaim", name, {"devices": {"requests": list(requests)}})


def template(name, *requests):
    return _object("ResourceClaimTemplate", name, {"spec": claim(name, *requests)["spec"]})


def allocation(node, driver, name):
    result = {"request": "r", "driver": driver, "pool": node, "device": name}
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {"devices": {"results": [result]}, "nodeSelector": {"nodeSelectorTerms": [term]}}


def using(claim=None, template=None):
    """For a pod's spec."""
    source = {"resourceClaimName": claim} if claim else {"resourceClaimTemplateName": template}
    return {"resourceClaims": [{"name": "nic", **source}]}
