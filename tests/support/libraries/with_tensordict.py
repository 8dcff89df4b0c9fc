"""`TensorDict` as a dataset, which is indexed once for a whole batch, and as what samples are stacked into."""

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, Dataset

from tests.support.libraries import SAMPLES


def _transitions():
    seen = torch.rand(SAMPLES + 1, 3, generator=torch.Generator().manual_seed(0))
    following = {"observation": seen[1:], "done": torch.arange(SAMPLES) % 5 == 4}
    return TensorDict(observation=seen[:-1], action=torch.arange(SAMPLES), next=following, batch_size=[SAMPLES])


def as_dataset():
    return DataLoader(_transitions(), batch_size=4, shuffle=True, collate_fn=lambda batch: batch)


def memory_mapped():
    def add_noise(batch):
        return batch.set("observation", batch["observation"] + torch.randn(len(batch), 3))

    return DataLoader(_transitions().memmap_(), batch_size=4, collate_fn=lambda batch: add_noise(batch.clone()))


class Steps(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        rollout = TensorDict(reward=torch.arange(5.0) * index, batch_size=[5], names=["time"])
        return TensorDict(rollout=rollout, goal=torch.tensor(index), task=f"task {index % 3}", batch_size=[])


def as_batch():
    return DataLoader(Steps(), batch_size=4, collate_fn=torch.stack)
