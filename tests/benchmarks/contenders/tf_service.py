"""tf.data service, with its dispatcher and worker in a second process. It runs in TensorFlow's own environment."""

from PIL import Image

from tests.benchmarks.child import Child
from tests.benchmarks.contenders.base import Contender, peer
from tests.benchmarks.results import Skipped
from tests.benchmarks.workloads import SIDE


class Service:
    def __init__(self):
        service = peer("tensorflow").data.experimental.service
        self.dispatcher = service.DispatchServer()
        self.worker = service.WorkerServer(service.WorkerConfig(self.dispatcher.target.partition("://")[2]))

    def address(self):
        return self.dispatcher.target

    def close(self):
        self.worker.stop()
        self.dispatcher.stop()


def _pad(tf, data):
    tokens = tf.RaggedTensor.from_row_splits(data.tokens.astype("int32"), data.offsets)
    labels = tf.constant(data.labels)

    def load(indices):
        rows = tf.gather(tokens, indices)
        mask = tf.sequence_mask(rows.row_lengths(), dtype=tf.int64)
        return tf.cast(rows.to_tensor(), tf.int64), mask, tf.gather(labels, indices)

    return lambda indices, threads: indices.batch(data.batch_size).map(load, threads)


def _large(tf, data):
    images = tf.constant(data.images)
    return lambda indices, threads: indices.batch(data.batch_size).map(
        lambda batch: (tf.gather(images, batch % len(data.images)), batch), threads
    )


def _jpeg(tf, data):
    sizes = []
    for path in data.paths:
        with Image.open(path) as image:
            sizes.append(image.size)
    corners = [data.corner(index, *sizes[index % len(sizes)]) for index in range(len(data))]
    paths, windows = tf.constant(data.paths), tf.constant([[top, left, SIDE, SIDE] for left, top in corners])

    def load(index):
        file = tf.io.read_file(paths[index % len(sizes)])
        image = tf.image.decode_and_crop_jpeg(file, windows[index], channels=3, dct_method="INTEGER_ACCURATE")
        return tf.transpose(image, [2, 0, 1]), index

    return lambda indices, threads: indices.map(load, threads).batch(data.batch_size)


_PIPELINES = {"pad": _pad, "large": _large, "jpeg": _jpeg}


class TfService(Contender):
    package = "tensorflow-cpu"
    slow_start = True

    def __init__(self, name, workers):
        if name not in _PIPELINES:
            raise Skipped("its workers cannot run Python code, such as this tokenizer")
        super().__init__(name, workers)
        service = self.owned.enter_context(Child("contenders.tf_service:Service"))
        self.tf = peer("tensorflow")
        self.pipeline = _PIPELINES[name](self.tf, self.data)
        self.address = service.call("address")

    def settings(self):
        return [
            {"threads": self.usual, "requests": 4},
            {"threads": self.usual, "requests": 1},
            {"threads": 1, "requests": 4},
        ]

    def batches(self, threads, requests):
        data, size = self.tf.data, len(self.data)
        service = data.experimental.service
        dataset = self.pipeline(data.Dataset.range(size).shuffle(size).repeat(), threads).prefetch(2)
        remote = service.distribute(
            service.ShardingPolicy.OFF, self.address, max_outstanding_requests=requests, compression=None
        )
        yield from dataset.apply(remote).prefetch(2)
