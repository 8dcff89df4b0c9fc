"""A released client trains from today's server, and today's client from a released server, as the release did."""

from functools import cache

import pytest

from tests.support.release.catalog import REPEATABLE
from tests.support.release.programs import training

pytestmark = pytest.mark.parametrize("direction", ["released client", "released server"])


@pytest.fixture(scope="module")
def outcome(released, today):
    """What a program returns in one pairing of client and server. It runs once for all the tests that ask."""
    pairings = {"reference": (released, released), "released client": (released, today)}
    pairings["released server"] = today, released

    @cache
    def attempt(pairing, program, *arguments):
        client, server = pairings[pairing]
        try:
            return client.python.call(program, server.url, *arguments)
        except AssertionError as failure:
            return failure

    def run(*call):
        if isinstance(result := attempt(*call), AssertionError):
            pytest.fail(str(result), pytrace=False)
        return result

    return run


@pytest.mark.parametrize("name", REPEATABLE)
def test_epochs_of_each_dataset(outcome, direction, name):
    program = training.each_dataset, tuple(REPEATABLE)
    assert outcome(direction, *program)[name] == outcome("reference", *program)[name]


@pytest.mark.parametrize("name", training.SETTINGS)
def test_epochs_under_each_setting(outcome, direction, name):
    assert outcome(direction, training.each_setting)[name] == outcome("reference", training.each_setting)[name]


def test_the_mappings_of_transformers(outcome, direction):
    modules, batches = outcome(direction, training.with_transformers)
    assert all(module.startswith("transformers.") for module in modules)
    assert batches == outcome("reference", training.with_transformers)[1]


def test_each_mistake_raises_the_same_class(outcome, direction):
    assert outcome(direction, training.errors) == outcome("reference", training.errors)
