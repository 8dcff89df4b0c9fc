"""A large body's numbers never reach `json.loads` whole, and mean what they would have meant there."""

import asyncio
import json

import numpy as np
import pytest
from starlette.exceptions import HTTPException

from batchwire.wire.settings import SamplerSpec, pack_numbers
from batchwire_server.api.bodies import slimmed
from batchwire_server.api.models import SessionRequest
from batchwire_server.sampling.samplers import checked_sampler

SIZE = 100_001
WEIGHTS, INDICES = np.random.default_rng(0).random(SIZE), np.random.default_rng(0).permutation(SIZE)
SPECS = {
    "packed weights": {"kind": "weighted", "weights": pack_numbers(WEIGHTS, "<f8")},
    "listed weights": {"kind": "weighted", "weights": WEIGHTS.round(3).tolist(), "num_samples": 5},
    "packed subset": {"kind": "subset", "indices": pack_numbers(INDICES, "<i8")},
    "listed indices": {"kind": "sequential", "index_list": (INDICES - 9).tolist()},
}
WRITERS = {
    "plain": json.dumps,
    "indented": lambda body: json.dumps(body, indent=1, separators=(" ,", " : ")),
    "escaped": lambda body: json.dumps(body).replace("/", "\\/").replace("+", "\\u002B").replace("A", "\\u0041"),
}


def read(*texts):
    async def each(text):
        rest, held = await slimmed(bytearray(text.encode()))
        assert len(rest) < 1000 and held
        return SessionRequest.model_validate(json.loads(rest))

    async def together():
        return await asyncio.gather(*map(each, texts))

    return asyncio.run(together())


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("spec", SPECS)
def test_the_sampler_is_the_one_that_was_sent(spec, writer):
    params = {"weights": [1, 2], "indices": 'a"indices":"b'}
    (request,) = read(WRITERS[writer]({"params": params, "sampler": SPECS[spec], "dataset": "d"}))
    found, expected = checked_sampler(request.sampler, SIZE), checked_sampler(SamplerSpec(**SPECS[spec]), SIZE)
    assert (found.name, request.params) == (expected.name, params)
    assert np.array_equal(found.values, expected.values)


def test_ranks_share_one_decoding_and_one_check():
    body = {"dataset": "d", "sampler": SPECS["packed weights"], "world_size": 9}
    requests = read(*(json.dumps({**body, "rank": rank}) for rank in range(8)))
    samplers = [checked_sampler(request.sampler, SIZE) for request in requests]
    del requests
    (late,) = read(json.dumps({**body, "rank": 8}))
    assert {*samplers} == {checked_sampler(late.sampler, SIZE)}


@pytest.mark.parametrize(
    "numbers",
    [
        '"' + "A" * 400_001 + '"',
        '"' + "A" * 400_004 + '"',
        '"' + "A" * 399_999 + '!"',
        '"' + "A" * (2**18 - 6) + "==" + "A" * (2**18 + 16) + '"',
        "[" + "1," * 200_000 + "]",
        "[" + "1," * 200_000 + "1.5]",
        "[" + "1," * 200_000 + f"{2**63}]",
        "[" + "1" * 400_000 + "]",
    ],
    ids=["cut", "half a number", "no base64", "padded within", "last comma", "fraction", "too large", "no comma"],
)
def test_bad_numbers_are_refused(numbers):
    with pytest.raises(HTTPException, match="422: The sampler's indices are not int64 values"):
        read(f'{{"dataset": "d", "sampler": {{"kind": "subset", "indices": {numbers}}}}}')


@pytest.mark.parametrize("rest", [{"params": {"weights": [1] * 10**5}}, {"encodings": [[]] * 10**6}])
def test_nothing_else_may_be_costly_to_parse(rest):
    with pytest.raises(HTTPException, match="413: Only a sampler's weights or indices"):
        read(json.dumps({"dataset": "d", **rest}))
