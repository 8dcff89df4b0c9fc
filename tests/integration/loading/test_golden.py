"""What a checkpoint means must never change. `tests/support/recording.py` says how to add a case."""

import pytest

from batchwire import RemoteLoader
from tests.support import recording

ORDERS, STATES = recording.read("golden_orders.json"), recording.read("saved_states.json")


@pytest.fixture(scope="module")
def url():
    with recording.serve() as server:
        yield server.url


@pytest.mark.parametrize("title", ORDERS)
def test_an_order_is_as_it_was_recorded(url, title):
    assert recording.golden_result(url, ORDERS[title]) == ORDERS[title]["result"]


@pytest.mark.parametrize("title", STATES)
def test_a_saved_state_goes_on_as_it_did(url, title):
    case = STATES[title]
    assert recording.continued(url, case, case["state"]) == case["result"]


def test_the_saved_configuration_means_what_it_did(url):
    loader = RemoteLoader(url, "both", batch_size=6)
    batch = loader.peek()
    assert loader.label_names == ["bad", "good"]
    assert bytes(batch["input_ids"][0, :7].tolist()) == b"Works.\0"
    assert batch["attention_mask"].sum(dim=1).tolist() == [6, 5, 15, 19, 19, 24]
    assert batch["labels"].tolist() == [1, 1, 0, 0, 0, 1]
