"""What the release pickled opens in today's code, and does there what it does in the release."""

import pytest

from tests.support.release.programs import pickling, unpickling


@pytest.fixture(scope="module")
def pickles(released):
    made = released.python.call(pickling.make, released.url)
    assert made.keys() == unpickling.USES.keys()
    return made


@pytest.mark.parametrize("name", unpickling.USES)
def test_a_released_pickle(released, today, pickles, name):
    expected = released.python.call(unpickling.use, name, pickles[name])
    assert today.python.call(unpickling.use, name, pickles[name]) == expected
