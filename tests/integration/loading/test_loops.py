"""Epochs, `len`, `peek` and `loader.last`; what a loop leaves behind; and the errors that reach it."""

import copy
import gc
import os
import pickle
import random
import signal
import threading

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

from batchwire import BatchwireError, DataError, NotFoundError, RemoteLoader, SettingsError, UnavailableError
from tests.support import assert_same, free_port, get_json, reader_threads, wait_until
from tests.support.loading import drawn, flat


@pytest.fixture(scope="module")
def epochs(server):
    with RemoteLoader(server.url, "numbers") as loader:
        return [drawn(loader) for _ in range(4)]


@pytest.fixture
def wait_for_clean_up(server):
    """With the collector off, so that only prompt clean-up passes."""

    def is_clean():
        sockets = [one for one in psutil.Process().net_connections() if one.raddr and one.raddr.port == server.port]
        if sockets or reader_threads() - threads:
            return False
        return not any(session["waiting_for"] for session in get_json(server.url, "/v1/sessions"))

    gc.collect()
    gc.disable()
    threads = set(threading.enumerate())
    yield lambda: wait_until(is_clean, what="threads, sockets and streams to end")
    gc.enable()


def test_each_loop_takes_the_next_epoch_in_a_new_order(remote, epochs):
    assert all(sorted(flat(epoch)) == list(range(50)) for epoch in epochs)
    assert len({str(epoch) for epoch in epochs}) == 4
    loader = remote()
    assert [drawn(loader) for _ in range(4)] == epochs


def test_last_describes_the_batch_just_yielded(remote):
    loader = remote()
    assert loader.last is None
    for epoch in range(2):
        for step, batch in enumerate(loader):
            last = loader.last
            assert (last.epoch, last.step, last.indices) == (epoch, step, batch.tolist())
            assert (last.skipped, last.repeated) == ([], 0)
    assert (loader.last.epoch, loader.last.step) == (1, 12)


@pytest.mark.parametrize("steps", [1, 12, 13])
def test_a_loop_after_a_break_takes_the_next_epoch_whole(remote, epochs, steps):
    loader = remote()
    assert drawn(loader, steps) == epochs[0][:steps]
    assert drawn(loader) == epochs[1]


def test_leaving_an_epoch_on_one_of_several_ranks_warns_unless_the_next_is_named(remote):
    loader = remote(rank=0, world_size=2)
    drawn(loader, 1)
    with pytest.warns(UserWarning, match="Epoch 0 was left at step 1"):
        drawn(loader, 1)
    loader.set_epoch(2)
    drawn(loader, len(loader))
    drawn(loader)
    assert loader.last.epoch == 3


def test_set_epoch_names_the_next_loop_and_later_ones_count_on(remote, epochs):
    loader = remote()
    for epoch in (2, 2, 0, np.int64(1)):
        loader.set_epoch(epoch)
        assert drawn(loader) == epochs[epoch]
    assert drawn(loader) == epochs[2]


def test_the_epoch_binds_at_the_first_next(remote, epochs):
    loader = remote()
    iter(loader)
    batches = iter(loader)
    loader.set_epoch(3)
    assert [batch.tolist() for batch in batches] == epochs[3]


def test_set_epoch_inside_a_loop_leaves_that_loop_alone(remote, epochs):
    loader, seen = remote(), []
    for batch in loader:
        loader.set_epoch(3)
        seen.append(batch.tolist())
    assert [seen, drawn(loader)] == [epochs[0], epochs[3]]


def test_two_loops_at_once_each_get_a_whole_epoch(remote, epochs):
    loader = remote()
    pairs = [(one.tolist(), other.tolist()) for one, other in zip(loader, loader, strict=True)]
    assert pairs == list(zip(epochs[0], epochs[1], strict=True))
    assert drawn(loader) == epochs[2]


def test_peek_moves_no_cursor(remote, epochs):
    loader = remote()
    assert [loader.peek().tolist(), loader.peek(12).tolist()] == [epochs[0][0], epochs[0][12]]
    assert loader.last is None
    for step, batch in enumerate(loader):
        assert loader.peek(1).tolist() == epochs[0][1]
        assert (batch.tolist(), loader.last.step) == (epochs[0][step], step)
    assert loader.peek().tolist() == epochs[1][0]
    for step in (13, 10**6):
        with pytest.raises(NotFoundError, match=f"no step {step}"):
            loader.peek(step)
    assert drawn(loader) == epochs[1]


@pytest.mark.parametrize(("batch_size", "drop_last"), [(1, False), (5, True), (7, False), (7, True), (51, True)])
def test_len_is_that_of_dataloader_before_during_and_after_a_loop(remote, batch_size, drop_last):
    loader = remote(batch_size=batch_size, drop_last=drop_last)
    steps = len(data.DataLoader(range(50), batch_size=batch_size, drop_last=drop_last))
    assert len(loader) == steps
    assert [len(loader) for _ in loader] == [steps] * steps
    assert len(loader) == steps


def test_a_length_that_changes_is_right_for_each_epoch_and_warns_once(remote):
    loader = remote("named", sampler="longer")
    assert len(loader) == len(drawn(loader)) == 2
    with pytest.warns(UserWarning, match=r"Epoch 1 has 3 steps, and len\(\) first gave 2"):
        assert len(loader) == len(drawn(loader)) == 3
    assert len(loader) == len(drawn(loader)) == 4


@pytest.mark.parametrize("prefetch", [1, 3, 1000])
def test_any_prefetch_gives_the_same_epochs(remote, epochs, prefetch):
    loader = remote(prefetch=prefetch)
    assert [drawn(loader) for _ in range(3)] == epochs[:3]


def test_a_copy_goes_on_by_itself(remote, epochs):
    loader = remote()
    drawn(loader)
    for duplicate in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        with duplicate:
            assert drawn(duplicate) == epochs[1]
    assert drawn(loader) == epochs[1]


def test_a_loop_leaves_the_trainers_generators_alone(remote):
    def states():
        return [random.getstate(), np.random.get_state(), torch.get_rng_state()]

    before = states()
    drawn(remote())
    assert_same(states(), before)


def test_clean_up_after_break(remote, wait_for_clean_up):
    for _ in remote("endless"):
        break
    wait_for_clean_up()


def test_clean_up_after_an_exception(remote, wait_for_clean_up):
    with pytest.raises(ZeroDivisionError) as caught:
        for _ in remote("endless"):
            raise ZeroDivisionError
    wait_for_clean_up()
    assert caught.tb is not None  # The traceback is still held, as it is in a notebook.


def test_clean_up_after_ctrl_c_while_waiting_for_a_batch(remote, wait_for_clean_up):
    def press_ctrl_c():
        wait_until(is_waiting)
        os.kill(os.getpid(), signal.SIGINT)

    def is_waiting():
        """For the batch that is stuck. Any earlier, the signal could land anywhere in the loop."""
        has_two = loader.last is not None and loader.last.step == 1
        return has_two and any(source._loop_waits for source in list(loader._remote._open))

    loader = remote("stuck", sampler=data.SequentialSampler(range(3)))
    interrupt = threading.Thread(target=press_ctrl_c)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            drawn(loader)
    finally:
        interrupt.join()
        signal.signal(signal.SIGINT, previous)
    wait_for_clean_up()
    assert loader.state_dict()["step"] == 2


def test_clean_up_after_a_whole_epoch_and_after_dropping_the_loader(server, wait_for_clean_up):
    loader = RemoteLoader(server.url, "numbers")
    drawn(loader)
    wait_for_clean_up()
    batches = iter(RemoteLoader(server.url, "endless"))
    next(batches)
    del batches
    wait_for_clean_up()


def test_close_ends_a_running_loop_and_the_session(server, remote, wait_for_clean_up):
    def sessions():
        return {session["id"] for session in get_json(server.url, "/v1/sessions")}

    before = sessions()
    with remote("endless") as loader:
        batches = iter(loader)
        next(batches)
        assert len(sessions() - before) == 1
    wait_for_clean_up()
    assert not sessions() - before
    with pytest.raises(BatchwireError, match="closed"):
        next(batches)
    assert loader.state_dict()["step"] == 1
    assert drawn(loader, 2) == [[0], [1]]


def test_an_exception_in_a_sample_comes_after_all_earlier_batches(remote, wait_for_clean_up):
    loader, seen = remote("faulty"), []
    with pytest.raises(DataError, match="Sample 205 of 'faulty' raised OSError: truncated photo") as caught:
        for batch in loader:
            seen += batch.tolist()
    assert seen == list(range(204))
    assert 'apps/loading.py", line' in str(caught.value)
    assert "in decode_photo" in str(caught.value)
    assert loader.state_dict()["step"] == 102
    wait_for_clean_up()


def test_an_exception_in_collation_names_the_batchs_samples(remote):
    seen = []
    with pytest.raises(DataError, match=r"(?s)Collating samples \[6, 7, 8\].*KeyError.*in picky_collate"):
        seen.extend(iter(remote("picky")))
    assert seen == [[0, 1, 2], [3, 4, 5]]


def test_an_exception_in_a_sampler_comes_with_its_traceback(remote):
    with pytest.raises(DataError, match=r"(?s)The sampler of 'named' raised ZeroDivisionError.*in __iter__"):
        drawn(remote("named", sampler="broken"))


@pytest.mark.parametrize("use", [len, drawn, RemoteLoader.peek, RemoteLoader.state_dict])
def test_an_unknown_dataset_lists_the_known_ones(remote, use):
    with pytest.raises(NotFoundError, match=r"no dataset named 'number'.*bare, ten"):
        use(remote("number"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ten", {"sampler": "balanced"}, "needs class labels"),
        ("named", {"sampler": "rotate"}, "no sampler named 'rotate'. Its samplers: rotated, growing"),
        ("named", {"sampler": "outside"}, "holds index 10, but the dataset has 10 samples"),
        ("text_keys", {}, "yielded 'a'. Only integer indices"),
        ("ten", {"sampler": data.SubsetRandomSampler([10])}, "holds index 10"),
        ("ten", {"sampler": data.RandomSampler(range(11))}, "draws from 11 samples, but the dataset has 10"),
        ("ten", {"sampler": data.WeightedRandomSampler([1, 9], 10)}, "one weight per sample, not per class"),
        ("ten", {"sampler": data.WeightedRandomSampler([-1] * 10, 10)}, "Weight 0 is -1"),
        ("ten", {"sampler": data.WeightedRandomSampler([0] * 10, 10)}, "0 weights are above zero"),
        ("own_batches", {"batch_size": 2}, "a batch sampler makes the batches"),
        ("single", {"batch_size": 2}, "served with batch_size=None"),
        ("ten", {"bucket": True}, "no sequence of numbers"),
        ("texts", {"max_tokens": 89}, "Sample 17 is 90 tokens long.*Raise max_tokens"),
    ],
)
def test_settings_that_do_not_fit_the_dataset_are_refused_at_first_use(remote, name, options, message):
    with pytest.raises(SettingsError, match=message):
        drawn(remote(name, **options))


def test_an_unreachable_server_is_named():
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(UnavailableError, match=f"Cannot reach {url}.*batchwire serve"):
        drawn(RemoteLoader(url, "numbers", retry_for=0.1))
