"""Small data in each of TRL's forms. Its words are w0 to w49."""

from datasets import Dataset
from torch.utils.data import DataLoader

from batchwire_server import PadCollate

SIZE = 8


def words(row, count):
    return "".join(f"w{(7 * row + 3 * at) % 50} " for at in range(count))


def _dataset(make):
    return Dataset.from_list([make(row) for row in range(SIZE)])


def _turn(role, row, count):
    return {"role": role, "content": words(row, count)}


def _tokens(row):
    ids = [5 + (row + at) % 50 for at in range(4 + row % 5)]
    return {"input_ids": ids, "completion_mask": [0, 0] + [1] * (len(ids) - 2)}


texts = _dataset(lambda row: {"text": words(row, 3 + row % 7), "number": row})
completions = _dataset(lambda row: {"prompt": words(row, 1 + row % 3), "completion": words(row + 1, 2 + row % 5)})
chats = _dataset(lambda row: {"messages": [_turn("user", row, 1 + row % 3), _turn("assistant", row + 1, 2 + row % 4)]})
tokens = _dataset(_tokens)
pairs = _dataset(
    lambda row: {"prompt": words(row, 2), "chosen": words(row + 1, 2 + row % 4), "rejected": words(row + 2, 3)}
)
labelled = _dataset(lambda row: dict.fromkeys(("input_ids", "labels"), _tokens(row)["input_ids"]))
packed = labelled.map(
    lambda row, at: {"seq_lengths": [*(cuts := [2, 1][at % 2 :]), len(row["labels"]) - sum(cuts)]}, with_indices=True
)
unsplit = DataLoader(packed, batch_size=2, collate_fn=PadCollate())
final = DataLoader(labelled, batch_size=2, collate_fn=PadCollate())
