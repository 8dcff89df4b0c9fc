"""Datasets that read through a C library: HDF5, LMDB, OpenCV, libsndfile and FFmpeg."""

import random

import av
import cv2
import h5py
import lmdb
import numpy as np
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from tests.support.libraries import SAMPLES, data


class Arrays(Dataset):
    """Without a file, it opens one at its first sample."""

    def __init__(self, file=None):
        self.file = file

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(data("arrays/lazy.h5"))
        return self.file["x"][index], self.file["y"][index]


def hdf5_lazy():
    return DataLoader(Arrays(), batch_size=4, shuffle=True, num_workers=2)


def hdf5_open():
    """Its file is open before the workers are forked."""
    return DataLoader(Arrays(h5py.File(data("arrays/shared.h5"))), batch_size=4, shuffle=True)


class Records(Dataset):
    def __init__(self):
        self.database = lmdb.open(str(data("records")), readonly=True, lock=False, readahead=False, meminit=False)

    def __len__(self):
        return self.database.stat()["entries"]

    def __getitem__(self, index):
        with self.database.begin() as transaction:
            return np.frombuffer(transaction.get(b"%08d" % index), np.uint8).reshape(3, 8, 8).copy()


def lmdb_records():
    return DataLoader(Records(), batch_size=4, shuffle=True, num_workers=2)


class Files(Dataset):
    def __init__(self, folder, pattern, read):
        self.paths, self.read = sorted(data(folder).glob(pattern)), read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(str(self.paths[index]))


def opencv():
    def read(path):
        image = cv2.resize(cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB), (24, 24), interpolation=cv2.INTER_AREA)
        return cv2.warpAffine(image, cv2.getRotationMatrix2D((12, 12), random.uniform(-30, 30), 1), (24, 24))

    return DataLoader(Files("photos", "*/*.jpg", read), batch_size=4, shuffle=True)


def flac():
    def collate(samples):
        waves = [torch.from_numpy(wave) for wave, _ in samples]
        return pad_sequence(waves, batch_first=True), torch.tensor([len(wave) for wave in waves]), samples[0][1]

    return DataLoader(
        Files("speech", "*.flac", lambda path: soundfile.read(path, dtype="float32")), 4, collate_fn=collate
    )


def read_frames(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def pyav():
    return DataLoader(Files("clips", "*.mp4", read_frames), batch_size=4, shuffle=True)
