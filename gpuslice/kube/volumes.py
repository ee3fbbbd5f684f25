"""A pod's volumes, as far as they bear on where it may run."""

from typing import NamedTuple

import msgspec

from gpuslice.kube.objects import Fields


class Disk(NamedTuple):
    """One that a pod's spec names directly. Pods on a node share it only if all just read."""

    identity: tuple[str, ...]
    read_only: bool


class _ClaimReference(Fields):
    claim_name: str = ""


class _GceDisk(Fields):
    pd_name: str = ""
    read_only: bool = False


class _EbsDisk(Fields):
    volume_id: str = msgspec.field(default="", name="volumeID")


class _IscsiDisk(Fields):
    iqn: str = ""
    read_only: bool = False


class _RbdImage(Fields):
    monitors: list[str] | None = None
    pool: str = "rbd"
    image: str = ""
    read_only: bool = False


class _EmptyDir(Fields):
    medium: str = ""


class Volume(Fields):
    name: str = ""
    empty_dir: _EmptyDir | None = None
    host_path: Fields | None = None
    config_map: Fields | None = None
    secret: Fields | None = None
    projected: Fields | None = None
    downward_api: Fields | None = msgspec.field(default=None, name="downwardAPI")
    image: Fields | None = None
    nfs: Fields | None = None
    csi: Fields | None = None
    persistent_volume_claim: _ClaimReference | None = None
    ephemeral: Fields | None = None
    gce_persistent_disk: _GceDisk | None = None
    aws_elastic_block_store: _EbsDisk | None = None
    iscsi: _IscsiDisk | None = None
    rbd: _RbdImage | None = None

    @property
    def suits_any_node(self) -> bool:
        """As far as kube-scheduler checks."""
        files = self.config_map, self.secret, self.projected, self.downward_api, self.image
        return any((*files, self.empty_dir, self.host_path, self.nfs, self.csi))

    @property
    def is_scratch_disk(self) -> bool:
        return self.empty_dir is not None and self.empty_dir.medium == ""

    @property
    def is_local(self) -> bool:
        """As cluster-autoscaler counts it."""
        on_disk = self.empty_dir is not None and self.empty_dir.medium != "Memory"
        return on_disk or self.host_path is not None

    @property
    def disks(self) -> list[Disk]:
        if gce := self.gce_persistent_disk:
            return [Disk(("gce", gce.pd_name), gce.read_only)]
        if ebs := self.aws_elastic_block_store:
            return [Disk(("ebs", ebs.volume_id), read_only=False)]
        if iscsi := self.iscsi:
            return [Disk(("iscsi", iscsi.iqn), iscsi.read_only)]
        if rbd := self.rbd:
            # One monitor in common makes it the same Ceph cluster.
            monitors = rbd.monitors or ()
            return [Disk(("rbd", it, rbd.pool, rbd.image), rbd.read_only) for it in monitors]
        return []
