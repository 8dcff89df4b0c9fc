"""An assignment that the server would never see is refused, and any other is the user's own."""

import copy
import pickle
from operator import attrgetter

import pytest

from batchwire import RemoteLoader, SettingsError

URL = "http://127.0.0.1:1"  # Nothing here may need a server.


@pytest.mark.parametrize(
    "path",
    [
        *["collate_fn", "batch_size", "drop_last", "num_workers", "worker_init_fn", "generator", "dataset", "sampler"],
        *["batch_sampler", "dataset.size", "dataset._size", "sampler.epoch", "batch_sampler.sampler.shuffle"],
        "batch_sampler.batch_size",
    ],
)
def test_a_change_to_the_pipeline_is_refused_by_name(path):
    loader = RemoteLoader(URL, "train")
    owner, _, name = path.rpartition(".")
    with pytest.raises(SettingsError, match=rf"loader\..*{name} cannot be set.*set_params") as caught:
        setattr(attrgetter(owner)(loader) if owner else loader, name, 16)
    assert isinstance(caught.value, AttributeError)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_the_users_own_attributes_stay_and_are_copied(duplicate):
    loader = RemoteLoader(URL, "train", drop_last=True)
    loader.name, loader.num_workers = "mine", 0
    assert (duplicate(loader).name, duplicate(loader).drop_last) == ("mine", True)
    assert type(duplicate(loader.dataset)) is type(loader.dataset)
    assert duplicate(loader.sampler)


def test_a_subclass_may_keep_settings_of_its_own():
    class Mine(RemoteLoader):
        worker_init_fn = None

        def __init__(self, collate_fn):
            self.drop_last = "mine"
            super().__init__(URL, "train")
            self.collate_fn = collate_fn

    loader = Mine(sum)
    loader.collate_fn, loader.worker_init_fn = max, print
    assert (loader.drop_last, loader.collate_fn, loader.worker_init_fn) == ("mine", max, print)
    with pytest.raises(SettingsError, match="num_workers"):
        loader.num_workers = 4
