"""A WebDataset shard as a table. A sample is a row, its image the column `image`, and each other member a column."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from batchwire_server.sources.images.listing import IMAGE_ENDINGS
from batchwire_server.sources.shards.shard_bytes import ShardBytes
from batchwire_server.sources.shards.tar import BLOCK, Sample, all_samples, find_header
from batchwire_server.sources.tables.formats.json_rows import cells_of, key_paths
from batchwire_server.sources.tables.formats.json_scanner import parse_json
from batchwire_server.sources.tables.table import SAMPLE_ROWS, BadRow, Row, Table, listed

IMAGE = "image"
_TOP_BYTES = 2**21
_SORTING = "A sample's members must be next to each other, as `tar --sort=name` puts them."


class TarLayout(NamedTuple):
    """What the top of a first shard shows."""

    paths: list[tuple[str, ...]]  # A member's ending, and the keys into it where it is JSON.
    usual_size: int
    has_nested_tars: bool


class TarTable(Table):
    """Samples of a tar file. The keys of a `.json` member are columns of their own, named like `json.label`."""

    is_part = True

    def __init__(self, data: ShardBytes, samples: Iterable[Sample], layout: TarLayout) -> None:
        super().__init__(data, [".".join(path) for path in layout.paths])
        self._samples, self.layout, self._key = samples, layout, ""

    @classmethod
    def top_of(cls, data: ShardBytes) -> "TarTable":
        samples = list(_top(all_samples(data)))
        members = [member for sample in samples for member in sample.members]
        paths: dict[tuple[str, ...], None] = {}
        for ending, content in members:
            if _is_image(ending):
                paths[IMAGE,] = None
            elif not isinstance(value := _value(ending, content), BadRow):
                paths.update(dict.fromkeys(key_paths({ending: value})))
        size = sum(BLOCK + len(content or b"") for _, content in members) // max(len(samples), 1)
        is_nested = any(find_header(content or b"") is not None for _, content in members)
        return cls(data, samples, TarLayout(list(paths), size, is_nested))

    def place(self, number: int) -> str:
        return f"{self.path}, sample {self._key!r} at byte {number}"

    def sample(self, only: Sequence[int] | None = None) -> list[list[Any]]:
        """A member that is missing or bad is a gap here, since it may belong to a column that is not served."""
        rows = [[self._row(sample, [path]) for path in self.layout.paths] for sample in self._samples]
        return [[None if isinstance(cell, BadRow) else cell[0] for cell in cells] for cells in zip(*rows, strict=True)]

    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        paths = [self.layout.paths[at] for at in positions]
        for sample in self._samples:
            self._key = sample.key
            yield sample.offset, self._row(sample, paths)

    def _row(self, sample: Sample, paths: Sequence[tuple[str, ...]]) -> list[Any] | BadRow:
        endings = [ending for ending, _ in sample.members]
        values: dict[str, Any] = {}
        for name in dict.fromkeys(path[0] for path in paths):
            found = _images(sample) if name == IMAGE else [member for member in sample.members if member[0] == name]
            what = "image" if name == IMAGE else f".{name} member"
            if not found:
                return BadRow(f"it has no {what}, only {listed(endings, 8)}. {_SORTING}")
            if len(found) > 1:
                return BadRow(
                    f"it has more than one {what}, among {listed(endings, 8)}. Give each sample a name of its own "
                    "before the first dot, or choose among them with shards(files, read)."
                )
            if found[0][1] is None:
                return BadRow(f"its {what} is a link. Make the archive with --dereference and --hard-dereference.")
            values[name] = found[0][1] if name == IMAGE else _value(*found[0])
            if isinstance(values[name], BadRow):
                return BadRow(f"its {what} is {values[name]}")
        return cells_of(values, paths)


def _top(samples: Iterator[Sample]) -> Iterator[Sample]:
    for count, sample in enumerate(samples, 1):
        yield sample
        if count == SAMPLE_ROWS or sample.offset > _TOP_BYTES:
            return


def _is_image(ending: str) -> bool:
    return f".{ending}".endswith(IMAGE_ENDINGS)


def _images(sample: Sample) -> list[tuple[str, bytes | None]]:
    return [member for member in sample.members if _is_image(member[0])]


def _value(ending: str, content: bytes | None) -> Any:
    try:
        text = (content or b"").decode("utf-8-sig")
    except UnicodeDecodeError:
        return content
    return parse_json(text) if f".{ending}".endswith(".json") else text
