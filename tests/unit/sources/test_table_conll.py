"""CoNLL in its dialects gives tagged sentences, and other text files stay as they are."""

import gzip
import logging

import pytest

from tests.support.files import load, write
from tests.support.tables import advised, both_ways, refusal, served, warnings

SENTENCES = [
    [("Mira", "B-PER"), ("left", "O"), ("New", "B-LOC"), ("York", "I-LOC"), (",", "O")],
    [("#", "O"), ("#sad", "O"), ('"', "O"), ("café", "O"), ("1984", "O")],
    [("Bo", "B-PER")],
]
EXPECTED = [(" ".join(word for word, _ in each), [tag for _, tag in each]) for each in SENTENCES]


def conll(line="{word}\t{tag}", above="", gap="\n"):
    return gap.join(
        above + "".join(line.format(at=at, word=word, tag=tag) + "\n" for at, (word, tag) in enumerate(each, 1))
        for each in SENTENCES
    )


PLAIN = conll()
DIALECTS = {
    "valid.txt": PLAIN,
    "a.conll": PLAIN,
    "a.tsv": PLAIN,
    "eng.testa": PLAIN,
    "a.txt.gz": gzip.compress(PLAIN.encode()),
    "spaces.txt": conll("{word} {tag}"),
    "aligned.txt": conll("{word:10}{tag}  "),
    "tab-between-sentences.txt": conll(gap="\t\n\n"),
    "windows.txt": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "spreadsheet.txt": PLAIN.replace('"', '""""').replace(",", '","').replace("\n\n", "\n\t\n").encode("cp1252"),
    "commas.csv": PLAIN.replace('"', '""""').replace(",", '","').replace("\t", ",").replace("\n\n", "\n,\n"),
    "semicolons.txt": PLAIN.replace('"', '""""').replace("\t", ";"),
    "tag-first.bio": conll("{tag}\t{word}"),
    "header.tsv": "Word\tTag\n" + PLAIN,
    "title.txt": "Tagged on Monday by us\n\n" + PLAIN,
    "2003.txt": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN B-NP {tag}") + "\n-DOCSTART- -X- -X- O\n\n",
    "comments.txt": conll("{word} _ _ {tag}", above="# id = 5\n# id 52f\tdomain=en\n"),
    "numbered.txt": conll("{at}\t{word}\t{tag}", above="#\thttp://example.org\t[2009]\n"),
    "a.conllu": conll("{at}\t{word}\t_\t{tag}\tX\t_\t0\troot\t_\t_", above="# text = ...\n")
    .replace("3\tNew", "3-4\tNewYork" + "\t_" * 8 + "\n3\tNew")
    .replace("5\t,", "4.1\tleft" + "\t_" * 8 + "\n5\t,"),
}


@pytest.fixture
def tags(tmp_path):
    return str(write(tmp_path, "tags.json", '["B-LOC", "B-PER", "I-LOC", "O"]'))


@both_ways
@pytest.mark.parametrize("name", DIALECTS)
def test_each_dialect_gives_the_tagged_sentences(tmp_path, name, stream, tags):
    assert served(tmp_path, name, DIALECTS[name], stream=stream, labels_from=tags if stream else None) == EXPECTED


def test_the_fingerprint_is_that_of_the_same_sentences_in_json(tmp_path):
    rows = [{"words": [word for word, _ in each], "tags": [tag for _, tag in each]} for each in SENTENCES]
    assert load(tmp_path, "a.txt", PLAIN).fingerprint == load(tmp_path, "a.jsonl", rows).fingerprint


def test_what_is_left_out_is_counted(tmp_path, caplog):
    caplog.set_level(logging.INFO, "batchwire")
    for name in ("a.conllu", "2003.txt"):
        load(tmp_path, name, DIALECTS[name])
    for counted in ("comment lines left out: 3", "1.1, left out: 2", "-DOCSTART- lines left out: 2"):
        assert counted in caplog.text


@both_ways
def test_a_validation_file_takes_its_tags_from_the_training_file(tmp_path, stream):
    train = str(write(tmp_path, "train.txt", DIALECTS["spaces.txt"]))
    pipeline = load(tmp_path, "valid.txt", "Al B-PER\nran O\n", labels_from=train, stream=stream)
    assert pipeline.label_names == ["B-LOC", "B-PER", "I-LOC", "O"]


@both_ways
def test_a_shard_with_no_entity_is_read_as_the_first(tmp_path, stream, tags):
    write(tmp_path, "data/1.txt", PLAIN)
    write(tmp_path, "data/2.txt", "so\tO\nit\tO\n")
    assert served(tmp_path, "data", stream=stream, labels_from=tags) == [*EXPECTED, ("so it", ["O", "O"])]


def test_other_columns_go_by_name_or_position(tmp_path):
    assert served(tmp_path, "2003.txt", DIALECTS["2003.txt"], label=1)[2] == ("Bo", ["NN"])
    assert served(tmp_path, "a.conllu", DIALECTS["a.conllu"], text="form", label="deprel")[2] == ("Bo", ["root"])
    assert served(tmp_path, "a.txt", PLAIN, label="") == [(text,) for text, _ in EXPECTED]


def test_parts_of_speech_are_tags_too(tmp_path):
    assert served(tmp_path, "a.txt", "The DT\ncat NN\n\nGo VB\nhome NN\n")[1] == ("Go home", ["VB", "NN"])


@both_ways
def test_two_columns_of_entities_are_a_question(tmp_path, stream, tags):
    options = {"stream": stream, "labels_from": tags}
    message = refusal(tmp_path, "a.tsv", conll("{at}\t{word}\t{tag}\tB-LOC"), **options)
    assert served(tmp_path, "a.tsv", **options, **advised(message)) == EXPECTED
    assert served(tmp_path, "a.tsv", **options, **advised(message, 1))[2] == ("Bo", ["B-LOC"])


@both_ways
def test_tags_of_an_unknown_kind_get_a_warning(tmp_path, stream, caplog):
    assert len(served(tmp_path, "a.txt", "hola\t0\nyou\t1\n\nsee\t1\namigo\t0\n", stream=stream)) == 4
    rows = served(tmp_path, "a.txt", stream=stream, **advised(warnings(caplog)))
    assert [text for text, _ in rows] == ["hola you", "see amigo"]


@pytest.mark.parametrize(
    "content",
    ["Plan B\nVitamin E\n\nType O\nModel S\n", "Roses are red\nViolets are blue\n\nSugar is sweet\n", "O\n\nB-X\n"],
)
def test_other_text_stays_a_sample_a_line(tmp_path, content):
    assert served(tmp_path, "a.txt", content) == [(line,) for line in content.split("\n") if line]


def test_a_table_of_words_stays_a_table(tmp_path, caplog):
    assert served(tmp_path, "a.csv", "text,label\nMira,B-PER\nran,O\n") == [("Mira", "B-PER"), ("ran", "O")]
    assert len(served(tmp_path, "b.tsv", "text\tlabel\ncat\tNOUN\ndog\tNOUN\n\ngo\tVERB\nsee\tVERB\n")) == 4
    assert "set --format conll" in warnings(caplog)


def test_a_named_format_overrules_the_look_of_a_file(tmp_path):
    assert served(tmp_path, "a.txt", PLAIN, format="text")[0] == ("Mira\tB-PER",)


@both_ways
@pytest.mark.parametrize(
    ("content", "cause", "kept"),
    [
        (PLAIN.replace("left\tO", "left"), "line 2: the number of fields is 1, not 2", 2),
        (PLAIN.replace("Mira\tB-PER", "Mira"), "line 1: the number of fields is 1, not 2", 2),
        (PLAIN.replace("left\tO", "\tO"), "line 2: the word is missing", 2),
        (conll("{at} {word} {tag}").replace("\n\n", "\n", 1), "line 6: word 6 is numbered '1'", 1),
    ],
)
def test_a_bad_line_is_named_and_costs_its_sentence(tmp_path, content, cause, kept, stream, tags):
    assert cause in refusal(tmp_path, "a.txt", content, stream=stream, labels_from=tags)
    assert served(tmp_path, "a.txt", stream=stream, labels_from=tags, on_error="skip") == EXPECTED[-kept:]


@both_ways
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_ten_columns_that_number_their_rows_are_no_treebank(tmp_path, name, stream):
    content = "".join(f"{at},0.5,1,2,3,4,5,6,7,{at % 2}\n" for at in (1, 2, 3))
    assert [row[-1] for row in served(tmp_path, name, content, label=9, stream=stream)] == [1, 0, 1]
    assert len(served(tmp_path, "b.txt", "1 a b c d e f g h i\n2 a b c d e f g h i\n", stream=stream)) == 2


def test_a_stray_blank_line_makes_no_sentences_of_a_table(tmp_path):
    assert len(served(tmp_path, "a.csv", "text,label\nshirt,S\nhat,M\nbra,B-cup\n\nsock,S\n")) == 4
    words = "Mira,B-PER\nleft,O\n" * 150
    assert len(served(tmp_path, "b.csv", f"text,label\n{words}\n{words}")) == 600


def test_a_header_is_known_by_its_name_for_the_tags(tmp_path):
    assert served(tmp_path, "a.tsv", f"wort\tlabel\n{PLAIN}") == EXPECTED


@both_ways
def test_options_that_ask_for_lines_get_them_with_a_warning(tmp_path, stream, caplog):
    assert served(tmp_path, "a.txt", PLAIN, text="text", stream=stream)[0] == ("Mira\tB-PER",)
    assert "leave out --text and set --format conll" in warnings(caplog)
