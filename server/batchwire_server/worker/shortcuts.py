"""Which pipelines run no code of the user's, and so can be gathered without seeding or building samples."""

from batchwire_server.collate.flat import FlatBatches, from_columns, from_pairs
from batchwire_server.collate.padding import pad_collate
from batchwire_server.pipeline.definition import Pipeline
from batchwire_server.sources.simple import SimpleDataset
from batchwire_server.sources.tables.dataset import CachedDataset


def flat_batches(pipeline: Pipeline) -> FlatBatches | None:
    """Call it before workers fork, so that they share any copy that it makes."""
    dataset, loader = pipeline.dataset, pipeline.loader
    if pipeline.reseed or (loader is not None and (loader.worker_init_fn or loader.batch_sampler is None)):
        return None
    if type(dataset) is SimpleDataset and pipeline.collate_fn is pad_collate:
        return from_pairs(dataset.__getitems__(range(len(dataset))))
    if type(dataset) is CachedDataset and (stored := dataset.stored_columns()) is not None:
        return from_columns(stored, pipeline.collate_fn)
    return None
