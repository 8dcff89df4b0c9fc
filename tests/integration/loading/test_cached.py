"""`Pipeline(cache=True)` through a server."""

import torch


def test_batches_and_states_are_those_without_a_cache(remote):
    plain, cached = (remote(name, batch_size=4, shuffle=True, seed=1) for name in ("uncached", "cached"))
    for _ in range(3):
        assert torch.equal(torch.cat(list(cached)), torch.cat(list(plain)))

    states, rest = [], []
    for batch in plain:
        states.append(plain.state_dict())
        rest.append(batch)
    cached.load_state_dict(states[2])

    assert torch.equal(torch.cat(list(cached)), torch.cat(rest[3:]))


def test_the_workers_fill_one_cache(remote, server):
    list(remote("cached", batch_size=4))

    assert "cached: the cache holds 40 of 40 samples" in server.output
