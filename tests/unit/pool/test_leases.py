import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire.streams.replicas.leases import LeaseTable
from batchwire.streams.replicas.replica import Replica


def test_a_failure_at_a_step_that_a_twin_has_sent_loses_no_step():
    ledger = LeaseTable(0, 3)
    late = ledger.grant("slow", 3, 3, 0)
    rival = ledger.hedge("quick", late, 0)
    ledger.add(rival, "batch")
    assert ledger.take() == "batch"
    ledger.add_failure(late, "error")
    assert ledger.release(late) == []
    ledger.add_failure(rival, "error")
    assert ledger.take() == "error"


@settings(max_examples=300)
@given(st.integers(0, 5), st.integers(0, 60), st.integers(1, 12), st.integers().map(random.Random))
def test_every_step_comes_once_and_in_order_whatever_fails(start, count, window, chance):
    ledger, leases, taken = LeaseTable(start, start + count), [], []

    def end(lease):
        for one in [lease, *ledger.release(lease)]:
            leases.remove(one)

    def send(lease):
        assert lease.step < ledger.head + window
        ledger.add(lease, [lease.step])
        if lease.step == lease.stop:
            end(lease)

    def take():
        while item := ledger.take():
            taken.extend(item)

    for _ in range(150):
        owner, move = chance.randrange(3), chance.choice(["grant", "race", "send", "send", "fail", "take"])
        if move == "grant" and (lease := ledger.grant(owner, chance.randint(1, window), window, 0)):
            leases.append(lease)
        elif move == "race" and (late := ledger.straggler(owner)):
            leases.append(ledger.hedge(owner, late, 0))
        elif move in ("send", "fail") and leases:
            (send if move == "send" else end)(chance.choice(leases))
        elif move == "take":
            take()
    take()
    while leases or ledger.head < ledger.stop:
        if not leases:
            leases.append(ledger.grant(0, window, window, 0))
        send(leases[0])
        take()
    assert taken == list(range(start, start + count))


@pytest.mark.parametrize("opening", [0.001, 0.05, 0.25, 2])
def test_a_lease_grows_until_most_of_it_is_work_however_slowly_it_opens(opening):
    replica, step_seconds = Replica(None), 0.001
    for _ in range(40):
        replica.learn(steps := replica.lease_steps, steps, opening + steps * step_seconds, opening)
    assert replica.lease_seconds == pytest.approx(max(0.25, 3 * opening), rel=0.05)


def test_one_stalled_opening_makes_no_huge_lease():
    replica = Replica(None)
    replica.learn(100, 100, 0.25, 0.001)
    replica.learn(100, 100, 60.25, 60)
    assert replica.lease_steps <= 200
