"""A Lightning module with a data module. The lines that end in "# batchwire" move its loading to another machine.

batchwire serve offload_lightning.py:Photos
BATCHWIRE_URL=http://127.0.0.1:8470 python offload_lightning.py /data/photos --devices 2

The folder holds train/CLASS/*.jpg and val/CLASS/*.jpg, on the server. With no URL, the script loads them itself.
Stop it at any time, and go on with --resume checkpoints/step=100.ckpt.
"""

import argparse
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import batchwire  # batchwire


@batchwire.offload  # batchwire
class Photos(lightning.LightningDataModule):
    def __init__(self, root, size=64, batch_size=32):
        super().__init__()
        self.save_hyperparameters()
        self.normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

    def setup(self, stage):
        root, size = self.hparams.root, self.hparams.size
        augment = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
        centre = [transforms.Resize(size), transforms.CenterCrop(size), transforms.PILToTensor()]
        self.train_set = datasets.ImageFolder(os.path.join(root, "train"), transforms.Compose(augment))
        self.val_set = datasets.ImageFolder(os.path.join(root, "val"), transforms.Compose(centre))
        self.num_classes = len(self.train_set.classes)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.hparams.batch_size)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        images, labels = batch
        return self.normalize(images / 255), labels


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        features = nn.Conv2d(3, 32, 5, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
        self.layers = nn.Sequential(*features, nn.Linear(128, classes))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        right = self.layers(images).argmax(1) == labels
        self.log("accuracy", right.float().mean(), batch_size=len(labels), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--output", default="checkpoints")
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    parser.add_argument("--resume")
    args = parser.parse_args()

    lightning.seed_everything(1)
    photos = Photos(args.data, args.size, args.batch_size)
    photos.setup("fit")
    checkpoints = ModelCheckpoint(args.output, "{step}", every_n_train_steps=args.save_every, save_top_k=-1)
    trainer = lightning.Trainer(devices=args.devices, max_epochs=args.epochs, callbacks=[checkpoints], logger=False)
    trainer.fit(Classifier(photos.num_classes), photos, ckpt_path=args.resume)
    trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")
