"""Tests of what a trainer may count on wherever its batches are computed.

A test module takes these in with the fixtures `url`, for the place under test, and `plain`, for one local worker.
"""

import pytest
from torch.utils.data import WeightedRandomSampler

from batchwire import DataError, NotFoundError, RemoteLoader
from tests.support import assert_same
from tests.support.scaling import assert_same_epoch, epoch

CASES = {
    "served defaults": ("tokens", {}),
    "rank of three": ("tokens", {"rank": 2, "world_size": 3, "batch_size": 7, "seed": 4}),
    "weighted": ("tokens", {"sampler": WeightedRandomSampler(range(1, 601), 200)}),
    "balanced": ("tokens", {"sampler": "balanced"}),
    "own sampler": ("tokens", {"sampler": "odd"}),
    "bucket": ("tokens", {"bucket": True}),
    "token budget": ("tokens", {"max_tokens": 200, "rank": 0, "world_size": 2}),
    "skipped samples": ("dirty", {"shuffle": False}),
    "large batches": ("pictures", {}),
}


class Contract:
    @pytest.mark.parametrize("case", CASES)
    def test_same_bytes(self, url, plain, case):
        dataset, settings = CASES[case]
        assert_same_epoch(epoch(url, dataset, **settings), epoch(plain, dataset, **settings))

    def test_epochs_follow_each_other_also_after_a_break(self, url, plain):
        def run(where):
            with RemoteLoader(where, "tokens") as loader:
                return [
                    len(loader),
                    loader.peek(9),
                    next(iter(loader)),
                    list(loader),
                    list(loader),
                    loader.state_dict(),
                ]

        assert_same(run(url), run(plain))

    def test_a_state_from_elsewhere_goes_on_with_other_ranks(self, url, plain):
        with RemoteLoader(plain, "tokens") as first:
            for _ in zip(range(11), first, strict=False):
                pass
            state = first.state_dict()

        def rest(where):
            with RemoteLoader(where, "tokens", rank=1, world_size=2) as loader:
                loader.load_state_dict(state)
                return [(batch, loader.last) for batch in loader]

        assert_same_epoch(rest(url), rest(plain))

    def test_an_exception_comes_after_all_earlier_batches(self, url):
        steps = []
        with RemoteLoader(url, "broken", shuffle=False) as loader, pytest.raises(DataError) as caught:
            for _ in loader:
                steps.append(loader.last.step)
        assert steps == list(range(100 // 8))
        assert "Sample 100" in str(caught.value)
        assert 'raise ValueError(f"sample {index} is rotten")' in str(caught.value)

    def test_a_batch_that_kills_workers_fails_only_its_stream(self, url, plain):
        with RemoteLoader(url, "fatal", shuffle=False) as loader, pytest.raises(DataError, match=r"16, 17, .*, 23"):
            list(loader)
        assert loader.last.step == 1
        assert_same_epoch(epoch(url, "sized"), epoch(plain, "sized"))

    def test_an_unknown_dataset_lists_the_known(self, url):
        with pytest.raises(NotFoundError, match="tokens, slow"):
            len(RemoteLoader(url, "missing"))
