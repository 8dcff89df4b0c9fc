"""SPDL, with a whole batch to each call, on its threads or in its process pool."""

import random
from functools import cache, partial
from itertools import count

import numpy as np

from tests.benchmarks.contenders.base import Contender, peer
from tests.benchmarks.photos import OTHER_DECODER, boxes
from tests.benchmarks.results import Skipped
from tests.benchmarks.served import as_tensors
from tests.benchmarks.workloads import SIDE, load, workload


class Spdl(Contender):
    package = "spdl"

    def __init__(self, name, workers):
        self.builder, self.defs = peer("spdl.pipeline").PipelineBuilder, peer("spdl.pipeline.defs")
        super().__init__(name, workers)
        self.load = partial(load, name)

    def settings(self):
        transfers = (8, 32) if self.data.light else (1,)
        return [
            *({"workers": self.usual, "batches_per_transfer": size} for size in transfers),
            *({"threads": count} for count in self.workers),
        ]

    def batches(self, threads=1, workers=0, batches_per_transfer=1):
        async def indices():  # A plain generator would cost a change of thread for each item.
            for epoch in count():
                for batch in self.data.epoch(epoch):
                    yield batch

        builder = self.builder().add_source(indices())
        if workers:
            pool = self.defs.ProcessPoolExecutorConfig(max_workers=workers, mp_context="fork")
            builder = builder.to(pool, buffer_size=batches_per_transfer)
        builder = builder.pipe(self.load, concurrency=threads)
        if workers:
            builder = builder.to(self.defs.MAIN_PROCESS, buffer_size=batches_per_transfer)
        builder = builder.add_sink(max(8, 2 * batches_per_transfer))
        pipeline = builder.build(num_threads=threads, max_failures=0, use_thread_output_queue=True)
        with pipeline.auto_stop():
            yield from map(as_tensors, pipeline)


class Decoding(Spdl):
    """`imagenet`. FFmpeg decodes, crops, scales, converts to RGB and flips, which is the quickest order."""

    def __init__(self, name, workers):
        super().__init__(name, workers)
        try:
            peer("spdl.io").load_image(self.data.paths[0])
        except RuntimeError as error:
            if "Failed to import libspdl" in str(error):
                raise Skipped("its decoder needs FFmpeg's shared libraries") from None
            raise
        self.data.tolerance = OTHER_DECODER
        self.load = _decode

    def settings(self):
        return [*({"threads": count} for count in self.workers), {"workers": self.usual}]


@cache
def _filters():
    scale = f"scale={SIDE}:{SIDE}:flags=bilinear"
    return [
        f"crop={width}:{height}:{left}:{top}:exact=1,{scale},format=pix_fmts=rgb24{flip}"
        for left, top, width, height in boxes(5000)
        for flip in ("", ",hflip")
    ]


def _decode(indices):
    from spdl import io

    paths, config = workload("imagenet").paths, io.demux_config(format="image2")  # Saves probing each file.
    packets = (io.demux_image(paths[index], demux_config=config) for index in indices)
    frames = [io.decode_packets(one, filter_desc=random.choice(_filters())) for one in packets]
    return io.to_numpy(io.convert_frames(frames)).transpose(0, 3, 1, 2), np.array(indices, np.int64)
