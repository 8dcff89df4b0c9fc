"""Plain text, one sample a line."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from batchwire_server.sources.files import Note, TextFile
from batchwire_server.sources.tables.table import Row, Table


class LinesTable(Table):
    """A text file, as a table of one column."""

    def __init__(self, file: TextFile, skip_lines: int, note: Note) -> None:
        super().__init__(file.path, ["text"])
        self.encoding = file.encoding
        self._file, self._skip_lines, self._note = file, skip_lines, note

    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        blank = 0
        with closing(self._file.lines(progress)) as lines:
            for number, line in enumerate(lines, 1):
                if number <= self._skip_lines:
                    continue
                if line.isspace():
                    blank += 1
                else:
                    yield number, [line.rstrip("\r\n")] * len(positions)
        if blank:
            self._note(f"{self.path.name}: blank lines left out: {blank:,}.")
