"""`imagenet` by tf.data, in the trainer's own process. It runs in TensorFlow's own environment."""

import numpy as np

from tests.benchmarks.contenders.base import Contender, peer
from tests.benchmarks.photos import OTHER_DECODER, boxes
from tests.benchmarks.workloads import SIDE


class TfData(Contender):
    """It decodes only the box. Its usual recipe does not antialias, so that is what is tuned."""

    package = "tensorflow-cpu"

    def __init__(self, name, workers):
        super().__init__(name, workers)
        self.tf = tf = peer("tensorflow")
        self.data.tolerance = OTHER_DECODER
        self._paths = tf.constant(self.data.paths)
        self._windows = tf.constant([[top, left, height, width] for left, top, width, height in boxes(5000)])

    def settings(self):
        return [{"threads": count, "antialias": False} for count in (*self.workers, "autotune")]

    def batches(self, threads, antialias):
        tf, size = self.tf, len(self.data)

        def load(index):
            window = self._windows[tf.random.uniform([], 0, len(self._windows), tf.int32)]
            image = tf.image.decode_and_crop_jpeg(tf.io.read_file(self._paths[index]), window, channels=3)
            image = tf.cast(tf.image.resize(image, [SIDE, SIDE], antialias=antialias), tf.uint8)
            return tf.image.random_flip_left_right(image), index

        calls = tf.data.AUTOTUNE if threads == "autotune" else threads
        dataset = tf.data.Dataset.range(size).shuffle(size).repeat().map(load, calls, deterministic=False)
        for images, labels in dataset.batch(self.data.batch_size).prefetch(2):
            yield np.from_dlpack(images).transpose(0, 3, 1, 2), labels
