"""Lightning on two processes. Stop it at any time and run it again.

batchwire serve batchwire_server.pipeline.demo:train batchwire_server.pipeline.demo:test
python with_lightning.py http://127.0.0.1:8470 checkpoints
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy

from batchwire import RemoteLoader


class Topics(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.scores = torch.nn.EmbeddingBag(100, 4, padding_idx=0)

    def training_step(self, batch):
        input_ids, _, labels = batch
        return cross_entropy(self.scores(input_ids), labels)

    def validation_step(self, batch):
        input_ids, _, labels = batch
        right = self.scores(input_ids).argmax(1) == labels
        self.log("accuracy", right.float().mean(), batch_size=len(labels), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.2)


if __name__ == "__main__":
    url, folder = sys.argv[1:]
    checkpoints = ModelCheckpoint(folder, every_n_train_steps=30, save_last=True)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, callbacks=[checkpoints], logger=False)
    trainer.fit(Topics(), RemoteLoader(url, "train", batch_size=200), RemoteLoader(url, "test"), ckpt_path="last")
    trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")
