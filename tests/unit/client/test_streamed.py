"""The client's side of a streamed dataset, against a scripted server whose faults fall on chosen steps."""

import logging
import pickle
from itertools import islice

import pytest

from batchwire import DataError, NotFoundError, ProtocolError, SettingsError, StateError, UnavailableError
from batchwire.wire.codec.encode import encode_batch
from batchwire.wire.frames import pack_header
from batchwire.wire.messages import End, Notice
from tests.support.scripted_server import ScriptedServer, scripted_loader


def epoch(number, draws=range(7)):
    return [[number, draw] for draw in draws]


def places(server):
    return [(body["cursor"]["step"], body["cursor"].get("place")) for body in server.requests]


def test_each_loop_is_an_epoch_and_none_is_read_on_speculation():
    loader = scripted_loader(server := ScriptedServer())
    assert [list(loader), list(loader)] == [epoch(0), epoch(1)]
    assert len(server.requests) == 2


def test_an_unknown_length_is_a_type_error_with_advice():
    loader = scripted_loader(ScriptedServer())
    assert loader
    for sized in loader, loader.dataset, loader.sampler, loader.batch_sampler:
        with pytest.raises(TypeError, match="steps_per_epoch"):
            len(sized)


def test_a_cut_stream_goes_on_from_its_latest_place():
    loader = scripted_loader(server := ScriptedServer(faults={0: None, 3: None, 5: UnavailableError("Stopping.")}))
    assert list(loader) == epoch(0)
    assert places(server) == [(0, None), (0, "0"), (3, "3"), (5, "5")]


def test_skipped_batches_stay_skipped_when_the_stream_is_cut_before_the_first():
    loader = scripted_loader(ScriptedServer(faults={4: None}))
    loader.set_epoch(0)
    assert list(loader._loop_from(4)) == epoch(0, range(4, 7))
    with pytest.raises(StateError, match="9 batches were to be skipped, and epoch 1 has 7"):
        list(loader._loop_from(9))


@pytest.mark.filterwarnings("ignore:The last step")
@pytest.mark.parametrize("even", [True, False])
def test_every_rank_has_one_state_from_its_last_batch_on(even):
    ranks = [scripted_loader(ScriptedServer(), rank=rank, world_size=2, even_batches=even) for rank in range(2)]
    fresh = ranks[0].state_dict()
    loop = iter(ranks[0])
    assert list(islice(loop, 4)) == epoch(0, [0, 2, 4, 6])
    assert len(list(ranks[1])) == 3 + even
    state = ranks[0].state_dict()
    assert list(loop) == []
    assert state == ranks[0].state_dict() == ranks[1].state_dict()
    assert (state.keys(), state["version"]) == (fresh.keys(), fresh["version"])
    resumed = scripted_loader(ScriptedServer())
    resumed.load_state_dict(state)
    assert list(resumed) == epoch(1)


def test_a_state_and_a_pickle_hold_the_place():
    loader = scripted_loader(ScriptedServer(), rank=1, world_size=2)
    assert list(islice(loader, 2)) == epoch(0, [1, 3])
    copy = pickle.loads(pickle.dumps(loader))
    resumed = scripted_loader(server := ScriptedServer())
    resumed.load_state_dict(copy.state_dict())
    assert (list(resumed), places(server)) == (epoch(0, range(4, 7)), [(2, "4")])
    copy.set_epoch(3)
    assert copy.state_dict().keys() == loader.state_dict().keys()


def test_peek_reads_from_the_nearest_place():
    loader = scripted_loader(server := ScriptedServer())
    loop = iter(loader)
    next(loop), next(loop)
    assert (loader.peek(5), loader.peek(1), next(loop)) == ([0, 5], [0, 1], [0, 2])
    assert places(server)[1:] == [(2, "2"), (0, "0")]
    with pytest.raises(NotFoundError, match="no step 9: epoch 0 has 7"):
        loader.peek(9)


def test_notices_are_logged_and_each_warning_is_given_once_at_the_loop(caplog):
    warning = Notice("It cannot be replayed.", warning=True).pack()
    loader = scripted_loader(ScriptedServer(faults={1: Notice("Replayed 10%").pack(), 2: warning, 4: warning}))
    with caplog.at_level(logging.INFO, "batchwire"), pytest.warns(UserWarning, match="replayed") as caught:
        assert list(loader) == epoch(0)
    assert [one.filename for one in caught] == [__file__]
    assert caplog.messages == ["stream: Replayed 10%"]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (End(2).pack(), "its epoch had not ended"),
        (b"".join(encode_batch(0, {"step": 2, "consumed": 3, "indices": [2]})), "without its place"),
        (pack_header({"type": "places", "step": 2, "places": [3]}), "places frame cannot be read"),
        (pack_header({"type": "end", "step": 2, "cursor": {"step": -1}}), "end frame cannot be read"),
    ],
    ids=["early end", "no place", "bad places", "bad end"],
)
def test_a_broken_stream_is_never_taken_for_an_epoch(frame, message):
    with pytest.raises(ProtocolError, match=message):
        list(scripted_loader(ScriptedServer(faults={2: frame})))


def test_replicas_are_read_one_at_a_time_from_the_same_place():
    first, second = ScriptedServer(faults={2: None}), ScriptedServer(url="http://two", faults={5: None})
    loader = scripted_loader(first, second)
    assert list(loader) == epoch(0)
    assert (places(first), places(second)) == ([(0, "0"), (5, "5")], [(2, "2")])
    first.down = True
    assert list(loader) == epoch(1)


def test_a_replica_of_other_data_is_not_used():
    first, second = ScriptedServer(faults={2: None}), ScriptedServer(url="http://two", fingerprint="other")
    with pytest.raises(StateError, match="http://two serves other batches than http://one"):
        list(scripted_loader(first, second))
    second.fingerprint = "data"
    loader = scripted_loader(first, second, retry_for=0)
    loader.state_dict()
    second.fingerprint, loop = "other", iter(loader)
    assert list(islice(loop, 2)) == epoch(0, range(2))
    with pytest.raises(UnavailableError, match=r"(?s)No replica could be used.*two: The fingerprint differs"):
        next(loop)


def test_a_batchs_own_error_is_not_tried_on_another_replica():
    first, second = ScriptedServer(faults={2: DataError("torn page")}), ScriptedServer(url="http://two")
    with pytest.raises(DataError, match="The replica http://one says: torn page"):
        list(scripted_loader(first, second))
    assert second.requests == []


@pytest.mark.parametrize("replicas", [1, 2])
def test_strict_false_adopts_the_data_now_served(replicas, caplog):
    servers = [ScriptedServer(url=f"http://{number}") for number in range(replicas)]
    loader = scripted_loader(*servers)
    list(islice(loader, 3))
    state = loader.state_dict()
    loader.load_state_dict(state, strict=False)
    assert (caplog.messages, servers[0].adapted) == ([], 1)  # Its replay may yet meet a change.
    for server in servers:
        server.fingerprint, server.draws = "grown", 9
    with pytest.raises(StateError, match="strict=False"):
        scripted_loader(*servers).load_state_dict(state)
    loader.load_state_dict(state, strict=False)
    assert "a shard was added" in caplog.text
    assert (list(loader), loader.state_dict()["fingerprint"]) == (epoch(0, range(3, 9)), "grown")
    assert not any("strict" in body for body in servers[0].requests)


RUN = [batch for number in range(9) for batch in epoch(number)]


@pytest.mark.parametrize("steps", [1, 3, 7, 10])
def test_counted_loops_go_on_over_one_connection_an_epoch(steps):
    with scripted_loader(server := ScriptedServer(), steps_per_epoch=steps) as loader:
        assert len(loader) == steps
        for number in range(4):
            loader.set_epoch(number)
            assert list(islice(loader, steps)) == RUN[number * steps :][:steps]
    assert places(server) == [(0, None)] * -(-4 * steps // 7)


def test_a_counted_loop_is_sought_from_the_nearest_place():
    with scripted_loader(server := ScriptedServer(), steps_per_epoch=5) as loader:
        assert list(islice(loader, 2)) == RUN[:2]
        assert (loader.peek(3), list(loader)) == (RUN[8], RUN[5:10])
        assert (places(server)[-2], server.requests[-2]["start"]) == ((2, "2"), 5)
        for number in 7, 7, 1, 3:
            loader.set_epoch(number)
            resumed = scripted_loader(ScriptedServer(), steps_per_epoch=5)
            resumed.load_state_dict(loader.state_dict())
            assert list(loader) == list(resumed) == RUN[5 * number :][:5]


def test_counted_loops_over_an_empty_stream_raise():
    loader = scripted_loader(ScriptedServer(draws=0), steps_per_epoch=5)
    for use in list, type(loader).peek:
        with pytest.raises(SettingsError, match="of 'stream' has no batch"):
            use(loader)
