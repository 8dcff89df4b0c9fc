"""`device` and `pin_memory` through a real server. The tests marked `cuda` need a GPU."""

import warnings

import pytest
import torch

from batchwire import RemoteLoader, SettingsError
from batchwire_server import Pipeline, serve_locally
from tests.support import assert_same
from tests.support.apps.numbered import STEPS, numbered

without_accelerator = pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.mps.is_available(), reason="this machine has an accelerator"
)


@pytest.fixture(scope="module")
def url():
    with serve_locally(Pipeline(range(STEPS), collate_fn=numbered), workers=1) as url:
        yield url


def test_another_device_gets_a_plain_move(url):
    batches = list(RemoteLoader(url, "train", device="meta"))
    assert len(batches) == STEPS
    for batch in batches:
        assert [(one.is_meta, one.shape, one.dtype) for one in batch] == [
            (True, one.shape, one.dtype) for one in numbered([0])
        ]


def test_the_default_is_the_cpu_whatever_torchs_default_device(url):
    with torch.device("meta"):
        batch = RemoteLoader(url, "train").peek(3)
    assert_same(batch, numbered([3]))


@without_accelerator
def test_pin_memory_with_no_accelerator_warns_once_and_goes_on(url):
    with warnings.catch_warnings(record=True) as caught, RemoteLoader(url, "train", pin_memory=True) as loader:
        warnings.simplefilter("always")
        for _ in range(2):
            assert [int(batch[2][0]) for batch in loader] == list(range(STEPS))
    assert len(caught) == 1
    assert "pin_memory=True" in str(caught[0].message)


def test_a_device_that_is_not_there_is_named(url):
    with pytest.raises(SettingsError, match="device='gpu' is not a torch device"):
        RemoteLoader(url, "train", device="gpu")
    with pytest.raises(SettingsError, match=r"device='cuda:99', but torch finds \d+ CUDA devices"):
        RemoteLoader(url, "train", device="cuda:99").peek()


@pytest.mark.cuda
def test_a_small_tensor_keeps_no_other_alive_on_the_gpu(url):
    before = torch.cuda.memory_allocated()
    with RemoteLoader(url, "train", device="cuda") as loader:
        kept = [batch[2] for batch in loader]
    # The allocator rounds every block up to 512 bytes.
    assert torch.cuda.memory_allocated() - before <= 512 * len(kept)


@pytest.mark.cuda
def test_a_bare_cuda_means_the_current_gpu_at_first_use(url):
    loader, last = RemoteLoader(url, "train", device="cuda"), torch.cuda.device_count() - 1
    with torch.cuda.device(last):
        assert {one.device for one in loader.peek()} == {torch.device("cuda", last)}


@pytest.mark.cuda
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_slow_consumer_stream_with_references_dropped_early(url, own_stream):
    """The host runs far ahead of the GPU here, so memory that was reused too early would change a sum."""
    sums = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in RemoteLoader(url, "train", device="cuda", prefetch=2):
            torch.cuda._sleep(50_000_000)
            sums.append(torch.stack([one.sum(dtype=torch.float64) for one in batch]))
            del batch
    torch.cuda.synchronize()
    assert [one.tolist() for one in sums] == [[step * 2**19, step * 200, step * 3] for step in range(STEPS)]
