"""The server's side of with_trainer.py: the built-in data as dicts, since the Trainer calls model(**batch)."""

from torch.utils.data import DataLoader

from batchwire_server import pad_collate
from batchwire_server.pipeline import demo


def collate(samples):
    return dict(zip(("input_ids", "attention_mask", "labels"), pad_collate(samples), strict=True))


train = DataLoader(demo.train.dataset, shuffle=True, collate_fn=collate)
test = DataLoader(demo.test.dataset, batch_size=256, collate_fn=collate)
