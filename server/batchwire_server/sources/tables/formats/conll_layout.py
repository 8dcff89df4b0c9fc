"""The columns of a CoNLL file, and whether a file is one, detected from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import groupby

from batchwire_server.sources.tables.table import loose

HEAD_LINES = 2000
DOCUMENT_MARK = re.compile(r'"?-DOCSTART-')
NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ranges, whose words follow, and its empty nodes.
_UNIVERSAL = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_SPAN_TAG = re.compile(r"O|[BIESLUM]([-_]\S+)?")
_ENTITY_TAG = re.compile(r"[BI][-_][^\W\d]")
_CHUNK_TAG = re.compile(r"[BIES]-(NP|VP|PP)")
_PART_OF_SPEECH = re.compile(r"NOUN|VERB|PROPN|PUNCT|DET|ADP|PRON|NN[SP]?|VB[DGNPZ]?|DT|JJ|PRP")
_COMMENT = re.compile(r'"?#(#*[ \t]|#*\s*$|(begin|end) document|\w+ ?=)')
_SETTING = re.compile(r'"?# ?[\w.]+ = ')
_NAMED_COLUMNS = re.compile(r"# *global\.columns *= *(.+)")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_SPACES = re.compile(r"[ \t]+")  # Not any white space: a no-break space may be a word.
_WORD_NAMES = ("word", "words", "token", "tokens", "form", "text")
_TAG_NAMES = {"tag", "tags", "label", "labels", "pos", "upos"}
_HEAD = re.compile(r"\d+|[_-]")  # The number of the word that a word depends on.
_MAX_TITLE_LINES = 5
_LONGEST_USUAL_SENTENCE = 200  # Words. Longer blocks are more likely a table's, with a stray blank line.
_LONGEST_LONE_SENTENCE = 50  # Words. A longer file with no blank line is a list of words.


class Evidence(IntEnum):
    """How far a file's lines show that it is CoNLL."""

    NONE = 0
    FITS = 1  # They can be read so.
    SHAPE = 2  # Words and recurring values, in blocks.
    LIKELY = 3  # The values are tags, though a table of words might have those too.
    SURE = 4


@dataclass(frozen=True)
class Layout:
    """What the lines of a CoNLL file hold."""

    separator: str  # A space stands for any run of spaces and tabs.
    is_quoted: bool = False  # As a spreadsheet saves it.
    names: list[str] = field(default_factory=list)
    word: int = 0
    tags: list[int] = field(default_factory=list)  # The columns that could be meant as the label.
    spans: list[int] = field(default_factory=list)  # Those with tags such as B-PER.
    is_numbered: bool = False  # The first column counts each sentence's words.
    first_number: int = 1
    first_line: int = 0  # How many lines lie above the first sentence.
    header: list[str] | None = None
    title: list[str] = field(default_factory=list)
    evidence: Evidence = Evidence.NONE

    def fields(self, line: str) -> list[str]:
        if self.separator not in " \t":
            cells = next(csv.reader([line.rstrip(f" \r\n{self.separator}")], delimiter=self.separator), [""])
            return [cell.strip(" ") for cell in cells] or [""]
        line = line.rstrip(" \t\r\n")
        fields = [each.strip(" ") for each in line.split("\t")]
        if self.separator == " " or (self.names and len(fields) != len(self.names)):
            spaced = _SPACES.split(line.lstrip(" \t"))
            fields = spaced if self.separator == " " or len(spaced) == len(self.names) else fields
        if self.is_quoted:
            return [each[1:-1].replace('""', '"') if _QUOTED.fullmatch(each) else each for each in fields]
        return fields

    def is_gap(self, line: str) -> bool:
        """A spreadsheet saves a blank line as a row of empty cells."""
        return not line.replace('""', "").strip(f" \t\r\n{self.separator}")

    def is_comment(self, line: str, fields: list[str]) -> bool:
        """`#` and `#hashtag` are words too, so a line that could be a word's is one."""
        if self.is_numbered:
            return fields[0].startswith("#")
        if not _COMMENT.match(line):
            return False
        is_tagged = len(fields) == len(self.names) and all(_SPAN_TAG.fullmatch(fields[at]) for at in self.spans)
        return not is_tagged or bool(_SETTING.match(line))


def detect_layout(
    lines: Sequence[str], skip_lines: int | None = None, header: bool | None = None, separator: str | None = None
) -> Layout:
    """`lines` are the file's first ones."""
    filled = [line for line in lines if line.strip() and not _COMMENT.match(line)]
    common = [each for each in "\t;," if sum(each in line.strip() for line in filled) > len(filled) / 2]
    choices = [separator] if separator else ["\t"] if "\t" in common else [" ", *common]
    layouts = (_layout(Layout(each), lines, skip_lines, header) for each in choices)
    return max(layouts, key=lambda layout: layout.evidence)


def _layout(layout: Layout, lines: Sequence[str], skip_lines: int | None, header: bool | None) -> Layout:
    """Comments are set aside, since they may have any shape."""
    is_break = [layout.is_gap(line) or bool(DOCUMENT_MARK.match(line)) for line in lines]
    body = {at: line for at, line in enumerate(lines) if at >= (skip_lines or 0) and not is_break[at]}
    if not (plain := {at: line for at, line in body.items() if not _COMMENT.match(line)} or body):
        return layout
    layout = replace(layout, is_quoted=_is_quoted([each for line in plain.values() for each in layout.fields(line)]))
    width = Counter(len(layout.fields(line)) for line in plain.values()).most_common(1)[0][0]
    layout = replace(layout, names=[str(at) for at in range(width)], first_line=skip_lines or 0)
    rows = {at: fields for at, line in plain.items() if len(fields := layout.fields(line)) == width}
    spans = [at for at in range(width) if _are_spans([fields[at] for fields in rows.values()])]
    # Some corpora put the tag before the word.
    word = next((at for at in range(width) if at not in spans), 0)
    layout = replace(layout, word=word, spans=[at for at in spans if at != word])
    layout = _below_header(layout, plain, header, may_have_title=skip_lines is None)
    if not (rows := {at: fields for at, fields in rows.items() if at >= layout.first_line}):
        return layout

    blocks = (block for breaks, block in groupby(range(len(lines)), is_break.__getitem__) if not breaks)
    sentences = [words for block in blocks if (words := [rows[at] for at in block if at in rows])]
    layout = _with_names(_with_numbering(layout, sentences), lines, list(rows.values()))
    strays = sum(at >= layout.first_line for at in plain) - len(rows)
    if width < 2 or strays > max(1, len(rows) / 20):
        return layout
    return replace(layout, evidence=_evidence(layout, lines, sentences))


def _is_quoted(fields: list[str]) -> bool:
    quoted = [each for each in fields if '"' in each]
    if not quoted or not all(map(_QUOTED.fullmatch, quoted)):
        return False
    return len(quoted) > len(fields) / 3 or all(set(each[1:-1]) & set('",;') for each in quoted)


def _are_spans(tags: list[str]) -> bool:
    """One tag may be a header's, and a few may be mistyped."""
    others = sum(not _SPAN_TAG.fullmatch(tag) for tag in tags)
    return others <= max(1, len(tags) / 50) and others < len(tags) / 2


def _below_header(layout: Layout, lines: dict[int, str], header: bool | None, *, may_have_title: bool) -> Layout:
    """A header is known by its name for the words, and a title by a blank line or a header below it."""
    top = {at: layout.fields(lines[at]) for at in list(lines)[: _MAX_TITLE_LINES if may_have_title else 1]}
    for at, fields in top.items():
        if len(fields) != len(layout.names):
            continue
        is_tagged = any(_SPAN_TAG.fullmatch(fields[column]) for column in layout.spans)
        names_tags = layout.spans or _TAG_NAMES & set(map(loose, fields))
        is_header = bool(names_tags) and not is_tagged and any(loose(name) in _WORD_NAMES for name in fields)
        is_header = is_header or any(loose(fields[column]) in _TAG_NAMES for column in layout.spans)
        title = [lines[above].strip() for above in top if above < at]
        if header or (is_header and header is None):
            return replace(layout, first_line=at + 1, header=fields, title=title)
        if is_tagged or not layout.spans:
            # A word that lacks its tag is a fault, and no title.
            is_title = title and at - 1 not in lines and not any(_SPAN_TAG.fullmatch(top[k][-1]) for k in top if k < at)
            return replace(layout, first_line=at, title=title) if is_title and " " in title[0] else layout
    return layout


def _with_numbering(layout: Layout, sentences: list[list[list[str]]]) -> Layout:
    numbers = [[row[0] for row in rows if not NOT_A_WORD.fullmatch(row[0])] for rows in sentences]
    for first in (1, 0) if len(layout.names) > 2 else ():
        counted = sum(len(each) > 0 and each[:2] == [str(first), str(first + 1)][: len(each)] for each in numbers)
        if counted > len(numbers) / 2:
            word = next((at for at in range(1, len(layout.names)) if at not in layout.spans), 1)
            return replace(layout, is_numbered=True, first_number=first, word=word)
    return layout


def _with_names(layout: Layout, lines: Sequence[str], rows: list[list[str]]) -> Layout:
    width = len(layout.names)
    declared = next((found[1].lower().split() for line in lines[:3] if (found := _NAMED_COLUMNS.match(line))), None)
    given = layout.header or (declared if declared and len(declared) == width else None)
    given = given or (_UNIVERSAL if layout.is_numbered and _are_universal(rows) else None)
    word = next((at for at, name in enumerate(given or ()) if loose(name) in _WORD_NAMES), layout.word)
    spans = [at for at in layout.spans if at != word]
    # CoNLL-2003 has chunks beside its entities, and people mean the entities.
    tags = [at for at in spans if not any(_CHUNK_TAG.fullmatch(row[at]) for row in rows)] or spans
    if not tags and given and "upos" in given:
        tags = [given.index("upos")]
    tags = tags or [at for at in range(word + 1, width) if any(row[at] not in ("_", "-") for row in rows)]
    usual = {word: "words"} | ({tags[0]: "tags"} if len(tags) == 1 else {})
    names = [name or str(at) for at, name in enumerate(given or [usual.get(at, "") for at in range(width)])]
    return replace(layout, names=names, word=word, tags=tags, spans=spans)


def _are_universal(rows: list[list[str]]) -> bool:
    """Any table of ten columns may number its rows, so the other columns must fit too."""
    if len(rows[0]) != len(_UNIVERSAL):
        return False
    head, upos = _UNIVERSAL.index("head"), _UNIVERSAL.index("upos")
    fitting = sum(bool(_HEAD.fullmatch(row[head])) and not row[upos].lstrip("-.")[:1].isdigit() for row in rows)
    return fitting > len(rows) / 2 and any("_" in row or _PART_OF_SPEECH.fullmatch(row[upos]) for row in rows)


def _has_entities(tags: list[str]) -> bool:
    """Sizes such as S, M and B-cup fit the pattern of tags, but no scheme mixes those with a type and without."""
    bare = sum(len(tag) == 1 and tag != "O" for tag in tags)
    return sum(bool(_ENTITY_TAG.match(tag)) for tag in tags) > bare


def _evidence(layout: Layout, lines: Sequence[str], sentences: list[list[list[str]]]) -> Evidence:
    rows = [row for sentence in sentences for row in sentence]
    if sum(" " in row[layout.word] for row in rows) > len(rows) / 10:
        return Evidence.NONE
    if any(map(DOCUMENT_MARK.match, lines)) or (layout.is_numbered and "upos" in layout.names):
        return Evidence.SURE
    if any(_has_entities([row[at] for row in rows]) for at in layout.spans):
        if len(sentences) > 1:
            return Evidence.SURE if len(rows) <= _LONGEST_USUAL_SENTENCE * len(sentences) else Evidence.LIKELY
        return Evidence.LIKELY if len(rows) <= _LONGEST_LONE_SENTENCE else Evidence.FITS
    if len(sentences) == 1 or len(rows) < 1.5 * len(sentences):
        return Evidence.FITS
    others = {at: [row[at] for row in rows] for at in range(len(layout.names)) if at != layout.word}
    if any(others[at].count("O") > len(rows) / 2 for at in layout.spans):
        return Evidence.LIKELY
    if any(len(set(filter(_PART_OF_SPEECH.fullmatch, column))) > 1 for column in others.values()):
        return Evidence.LIKELY
    has_words = sum(row[layout.word].isalpha() for row in rows) > len(rows) / 2
    has_tags = any(len(set(column)) <= len(rows) / 2 for column in others.values())
    is_terse = not any(" " in cell for column in others.values() for cell in column)
    return Evidence.SHAPE if has_words and has_tags and is_terse else Evidence.FITS
