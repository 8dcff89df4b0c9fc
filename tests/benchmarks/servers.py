"""Starting `batchwire serve` for a benchmark."""

from tests.benchmarks import photos
from tests.benchmarks.corpora import CROP, GPT2, RESIZE, ROW, shard_files
from tests.benchmarks.workloads import SIDE, pad_file
from tests.support import Server, running

PACKED_BYTES = ["--stream", "--text", "text", "--pack", ROW]
PACKED_TOKENS = [*PACKED_BYTES, "--tokenizer", GPT2]
CROPPED = ["--stream", "--label", "cls", "--resize", RESIZE, "--center-crop", CROP]

_PHOTOS = {"photos": [], "photos_cached": ["--cache-samples"]}


def target(source, folder=None):
    """The arguments that serve `source` under that name: files, or a name in served.py or recipes.py."""
    if source == "pad_file":
        return [f"{source}={pad_file()}", "--tokens", "tokens", "--label", "label"]
    if source in _PHOTOS:
        return [f"{source}={folder or photos.folder()}", "--random-resized-crop", SIDE, "--flip", *_PHOTOS[source]]
    return [f"tests.benchmarks.{'recipes' if source.startswith('user_') else 'served'}:{source}"]


def serving(*commands):
    """A context manager that gives a server for each list of arguments."""
    return running(*(Server(*command) for command in commands))


def shards_in(folder, name="shards"):
    """The argument that serves a folder of shards under that name."""
    return f"{name}={folder}/*{shard_files(folder)[0].suffix}"
