"""An ImageNet trainer. The lines that end in "# batchwire" are all that moves its loading to another machine.

batchwire serve offload_imagenet.py:make_loaders
BATCHWIRE_URL=http://127.0.0.1:8470 torchrun --nproc-per-node 2 offload_imagenet.py /data/imagenet
... --resume checkpoint.pt

The folder holds train/CLASS/*.jpg and val/CLASS/*.jpg, on the server. With no URL, the script loads them itself.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, models, transforms

import batchwire  # batchwire

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--arch", default="resnet50")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=128, help="for each rank")
parser.add_argument("--workers", type=int, default=4)
parser.add_argument("--epochs", type=int, default=90)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", default="checkpoint.pt")
parser.add_argument("--resume")


@batchwire.offload  # batchwire
def make_loaders(args):
    normalize = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    augment = [transforms.RandomResizedCrop(args.size), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(args.size * 8 // 7), transforms.CenterCrop(args.size)]
    train_set = datasets.ImageFolder(os.path.join(args.data, "train"), transforms.Compose(augment + normalize))
    val_set = datasets.ImageFolder(os.path.join(args.data, "val"), transforms.Compose(centre + normalize))
    if args.distributed:
        train_sampler = DistributedSampler(train_set, seed=args.seed)
        val_sampler = DistributedSampler(val_set, shuffle=False)
    else:
        train_sampler = val_sampler = None
    options = {"batch_size": args.batch_size, "num_workers": args.workers}
    train_loader = DataLoader(train_set, shuffle=train_sampler is None, sampler=train_sampler, **options)
    return train_loader, DataLoader(val_set, sampler=val_sampler, **options), len(train_set.classes)


def train(loader, model, optimizer, args):
    model.train()
    for images, labels in loader:
        loss = cross_entropy(model(images.to(args.device)), labels.to(args.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@torch.no_grad()
def validate(loader, model, args):
    model.eval()
    counts = torch.zeros(2, device=args.device)
    for images, labels in loader:
        counts[0] += (model(images.to(args.device)).argmax(1) == labels.to(args.device)).sum()
        counts[1] += len(labels)
    if args.distributed:
        dist.all_reduce(counts)
    return counts.tolist()


def main():
    args = parser.parse_args()
    args.rank, args.gpu = int(os.environ.get("RANK", 0)), int(os.environ.get("LOCAL_RANK", 0))
    args.distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    args.device = torch.device(f"cuda:{args.gpu}" if torch.cuda.is_available() else "cpu")
    if args.device.type == "cuda":
        torch.cuda.set_device(args.device)
    if args.distributed:
        dist.init_process_group("nccl" if args.device.type == "cuda" else "gloo")
    torch.manual_seed(args.seed)

    train_loader, val_loader, classes = make_loaders(args)
    network = models.get_model(args.arch, num_classes=classes).to(args.device)
    optimizer = torch.optim.SGD(network.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30)
    parts, args.start_epoch = {"model": network, "optimizer": optimizer, "scheduler": scheduler}, 0
    if args.resume:
        checkpoint = torch.load(args.resume, map_location=args.device)
        args.start_epoch = checkpoint["epoch"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
    model = DistributedDataParallel(network) if args.distributed else network

    for epoch in range(args.start_epoch, args.epochs):
        # The usual `if args.distributed:` would leave a lone process on epoch 0's order after --resume.
        if hasattr(train_loader.sampler, "set_epoch"):  # batchwire
            train_loader.sampler.set_epoch(epoch)
        train(train_loader, model, optimizer, args)
        right, total = validate(val_loader, model, args)
        scheduler.step()
        if args.rank == 0:
            print(f"epoch {epoch}: accuracy {right / total:.3f} of {total:.0f}")
            torch.save({"epoch": epoch + 1, **{name: part.state_dict() for name, part in parts.items()}}, args.output)
    return model


if __name__ == "__main__":
    trained = main()
    if dist.is_initialized():
        dist.destroy_process_group()
