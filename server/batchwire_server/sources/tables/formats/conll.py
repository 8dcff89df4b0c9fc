"""CoNLL: a word and its tags on each line, and a blank line after each sentence. A row is a sentence."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice

from batchwire_server.sources.files import MAX_ROW_SIZE, Caution, Note, TextFile, too_long
from batchwire_server.sources.tables.formats.conll_layout import DOCUMENT_MARK, NOT_A_WORD, Layout
from batchwire_server.sources.tables.table import BadRow, Row, Table, listed, shown

_LONGEST_SENTENCE = 200  # Words. A file that is one longer sentence has more likely lost its blank lines.


class ConllTable(Table):
    """A CoNLL file. Each cell is a list, with an item for each word."""

    def __init__(self, file: TextFile, layout: Layout, note: Note) -> None:
        super().__init__(file.path, layout.names)
        self._file, self._layout, self._note = file, layout, note
        if layout.names:
            self.usual_text = layout.names[layout.word]
            self.usual_labels = [layout.names[at] for at in layout.tags]
        if layout.title:
            note(f"{file.path.name}: skipped {listed(layout.title, 3)} above the first sentence.")

    def rows(self, positions: Sequence[int], progress: Callable[[float], None]) -> Generator[Row, None, None]:
        left_out: Counter[str] = Counter()
        count = length = 0
        with closing(self._file.lines(progress)) as lines:
            for sentence in self._sentences(lines, left_out):
                count, length = count + 1, len(sentence)
                faults = ((number, self._fault(at, fields)) for at, (number, fields) in enumerate(sentence))
                if fault := next(((number, BadRow(cause)) for number, cause in faults if cause), None):
                    yield fault
                else:
                    yield sentence[0][0], [[fields[at] for _, fields in sentence] for at in positions]
        for kind, total in left_out.items():
            self._note(f"{self.path.name}: {kind} left out: {total:,}.")
        if count == 1 and length > _LONGEST_SENTENCE:
            self._note(Caution(f"{self.path.name} has no blank lines, so its {length:,} words are one sentence."))

    def _sentences(self, lines: Iterator[str], left_out: Counter[str]) -> Iterator[list[tuple[int, list[str]]]]:
        """The number and the fields of each word's line."""
        layout = self._layout
        sentence: list[tuple[int, list[str]]] = []
        size = 0
        for number, line in islice(enumerate(lines, 1), layout.first_line, None):
            line = line.removeprefix("\ufeff") or line  # Files joined end to end keep the byte-order mark of each.
            if (is_mark := DOCUMENT_MARK.match(line)) or layout.is_gap(line):
                if is_mark:
                    left_out["-DOCSTART- lines"] += 1
                if sentence:
                    yield sentence
                sentence, size = [], 0
                continue
            fields = layout.fields(line)
            if (layout.is_numbered or not sentence) and layout.is_comment(line, fields):
                left_out["comment lines"] += 1
            elif layout.is_numbered and NOT_A_WORD.fullmatch(fields[0]):
                left_out["lines of ranges and empty nodes, such as 1-2 and 1.1,"] += 1
            else:
                sentence.append((number, fields))
                if (size := size + len(line)) > MAX_ROW_SIZE:
                    raise too_long(self.place(sentence[0][0]))
        if sentence:
            yield sentence

    def _fault(self, at: int, fields: list[str]) -> str | None:
        """What is wrong with the line of a sentence's word number `at`, from 0."""
        layout = self._layout
        if len(fields) != len(layout.names):
            return f"the number of fields is {len(fields)}, not {len(layout.names)}, in {shown(' '.join(fields))}."
        if not fields[layout.word]:
            return f"the word is missing before {shown(fields[-1])}."
        if layout.is_numbered and fields[0] != str(at + layout.first_number):
            return f"word {at + layout.first_number} is numbered {shown(fields[0])}. A blank line may be missing above."
        if fields == layout.header:
            return "the header is repeated here."
        return None
