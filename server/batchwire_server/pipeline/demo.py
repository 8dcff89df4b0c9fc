"""Built-in data for the demo: generated word sequences, each mostly about one of four topics. Needs no download."""

import random

from torch.utils.data import DataLoader, Dataset

from batchwire_server.collate.padding import pad_collate
from batchwire_server.pipeline.definition import Pipeline

TOPICS = {
    "cooking": "onion garlic oven simmer butter flour recipe pan spice roast dough ladle",
    "space": "orbit comet rocket planet telescope moon launch galaxy crater probe star eclipse",
    "music": "chord drum melody violin tempo chorus piano rhythm concert bass tune scale",
    "weather": "rain cloud frost storm breeze thunder fog sunshine hail drizzle snow forecast",
}
_FILLER = "the a and of with near after before some every that this was is very quite then again today slowly"
VOCABULARY = ["[PAD]", *_FILLER.split(), *" ".join(TOPICS.values()).split()]
_IDS = {word: number for number, word in enumerate(VOCABULARY)}
_TOPIC_WORDS = [words.split() for words in TOPICS.values()]


class _Sentences(Dataset[tuple[list[int], int]]):
    """A dataset of generated sentences and their topics."""

    def __init__(self, split: str, size: int) -> None:
        self._split, self._size = split, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> tuple[list[int], int]:
        chance = random.Random(f"{self._split}:{index}")
        topic = index % len(TOPICS)
        sources = [_FILLER.split(), _TOPIC_WORDS[topic], VOCABULARY[1:]]
        length = 4 + int(chance.lognormvariate(2.2, 0.6))
        return [_IDS[chance.choice(words)] for words in chance.choices(sources, [5, 3, 2], k=length)], topic


def _pipeline(split: str, size: int, batch_size: int, shuffle: bool) -> Pipeline:
    return Pipeline(
        DataLoader(_Sentences(split, size), batch_size=batch_size, shuffle=shuffle, collate_fn=pad_collate),
        labels=[index % len(TOPICS) for index in range(size)],
        label_names=list(TOPICS),
        decode=lambda ids: [VOCABULARY[number] for number in ids],
    )


train = _pipeline("train", 20_000, batch_size=32, shuffle=True)
test = _pipeline("test", 2_000, batch_size=256, shuffle=False)
