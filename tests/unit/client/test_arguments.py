"""Arguments that `RemoteLoader` refuses before it asks a server."""

import pytest
import torch
from torch.utils import data

from batchwire import RemoteLoader, SettingsError
from tests.support.apps import loading as app


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be an integer of at least 1, not 0"),
        ({"batch_size": 2.0}, "batch_size must be an integer"),
        ({"batch_size": True}, "batch_size must be an integer"),
        ({"shuffle": "yes"}, "shuffle must be True or False"),
        ({"max_tokens": -1}, "max_tokens must be an integer"),
        ({"seed": 2**64}, "seed must be an integer from"),
        ({"rank": 2, "world_size": 2}, "rank must be an integer from 0 to 1"),
        ({"prefetch": 0}, "prefetch must be"),
        ({"retry_for": -1}, "retry_for must be"),
        ({"sampler": "balanced", "shuffle": True}, "sampler and shuffle=True exclude each other"),
        ({"sampler": app.Backwards()}, "A Backwards cannot be sent"),
        ({"sampler": data.DistributedSampler(range(4), 2, 0)}, "Ranks need no DistributedSampler"),
        ({"sampler": type("Mine", (data.RandomSampler,), {})(range(4))}, "A Mine cannot be sent"),
        ({"sampler": [[0, 1], [2, 3]]}, r"sampler= needs a flat sequence .* shape \(2, 2\)"),
        ({"sampler": torch.tensor([True, False])}, "integer indices"),
        ({"sampler": [2**64 - 1]}, "which no dataset has"),
        ({"sampler": range(3), "shuffle": True}, "exclude each other"),
        ({"sampler": data.SubsetRandomSampler([0.5, 1.5])}, "integer indices"),
        ({"sampler": data.SubsetRandomSampler(["1", "2"])}, "integer indices"),
        ({"sampler": data.SubsetRandomSampler(torch.tensor([True, False]))}, "integer indices"),
        ({"sampler": data.SubsetRandomSampler(torch.ones(3).nonzero())}, r"shape \(3, 1\)"),
    ],
)
def test_settings_that_are_wrong_in_themselves_are_refused_at_once(options, message):
    with pytest.raises(SettingsError, match=message):
        RemoteLoader("http://127.0.0.1:1", "numbers", **options)


@pytest.mark.parametrize("url", ["cpu-box:8470", "ftp://cpu-box", "", None])
def test_a_url_that_is_none(url):
    with pytest.raises(SettingsError, match="url must look like"):
        RemoteLoader(url, "numbers")
