"""What the scheduler remembers to save time must be what it would work out afresh."""

from gpuslice.domain.site import site_of
from gpuslice.scheduling.room.leads import Leads


def assert_nothing_is_stale(scheduler, now):
    books, room = scheduler._books, scheduler.room
    for gang in books.roster:
        assert gang.minimums in (None, books.roster._sources.minimums(gang.names, gang.stated))

    agenda, scene = room._agenda, room._agenda._scene(now)
    afresh = Leads(books, scheduler._waitlist, scheduler._gangs.turns)
    assert [*agenda._leads.find(scene).items()] == [*afresh.find(scene).items()]
    for pod, is_inside in agenda._inside_min.items():
        assert is_inside == books.fitter.is_inside_min(agenda._needed(pod))

    if room._handover._told_at == books.ledger.version:
        told = {(uid, node) for node, uids in room._handover._told.items() for uid in uids}
        assert told == {(uid, it.node) for uid, it in books.ledger.kept()}

    if (shown := scheduler._reservations._as_shown) is not None:
        sites = {uid: pod.spec.reserved for uid, pod in books.pods.items() if pod.spec.reserved}
        assert sites == {uid: site_of(it.footprint) for uid, it in shown.items()}
