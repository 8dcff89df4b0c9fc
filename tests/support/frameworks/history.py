"""A record of the batches that a job trained on, and assertions about it."""

from dataclasses import dataclass, field

SIZE = 101  # Of `points`: on two ranks, 13 steps, the last of 3 and 2 samples.
STREAMED_SIZE = 37
STREAMED = {"dataset": "streamed", "shuffle": True}  # Arguments of a loader: on two ranks, 5 steps.


@dataclass
class History:
    """Of one rank. `batches` are the (epoch, indices) that the model trained on."""

    batches: list = field(default_factory=list)
    evaluations: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)

    def finish(self, model):
        self.weights = {name: value.tolist() for name, value in model.state_dict().items()}
        return self


def samples(histories, epoch, steps=slice(None)):
    """Of all ranks, sorted."""
    per_rank = [[indices for number, indices in history.batches if number == epoch][steps] for history in histories]
    return sorted(index for batches in per_rank for indices in batches for index in indices)


def assert_whole_epochs(histories, epochs):
    assert len({len(history.batches) for history in histories}) == 1
    for epoch in epochs:
        assert samples(histories, epoch) == list(range(SIZE))


def assert_resumed(resumed, unbroken, steps, loads):
    """`resumed` went on after `steps` batches, ended as `unbroken` did, and loaded none of the batches before."""
    for one, whole in zip(resumed, unbroken, strict=True):
        assert one.batches == whole.batches[steps:]
        assert one.weights == whole.weights != {}
        assert not loads & {(epoch, index) for epoch, indices in whole.batches[:steps] for index in indices}
        epoch, indices = one.batches[0]
        assert (epoch, indices[0]) in loads
