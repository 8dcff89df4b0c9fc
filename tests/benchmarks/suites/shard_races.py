"""Streams of shards beside their peers: tokens a second, the first batch, and images a second."""

from dataclasses import replace

from tests.benchmarks import corpora
from tests.benchmarks.corpora import IMAGE_WINDOW, IMAGES, ROW, ROWS, TEXT_WINDOW
from tests.benchmarks.race import BATCHWIRE, DATASETS, TOKENIZER, WEBDATASET, ZEPHON, ZEPHON_STOCK, Race, describe
from tests.benchmarks.results import CPUS, Result, ratio, require, spread

_TEXT = replace(BATCHWIRE, target="text:Batchwire")


def text_corpus(options):
    """The work grows with the cores and with --seconds."""
    return corpora.text_shards(4 * CPUS, 0.25 if options.quick else 3 * options.seconds)


def _race(result, entrants, options, corpus, rounds=3, **arguments):
    """Tunes on the first corpus, and races on the one that is named."""
    entrants = [replace(one, arguments=arguments) for one in entrants]
    with Race(result, corpus, entrants, options) as race:
        race.tune(options.seconds)
        for lane in race.lanes.values():
            lane.load = corpus
        race.run(options.seconds, min(options.rounds, rounds))
    return race, sorted(race.lanes.values(), key=lambda lane: -lane.median())


def _against(race, key):
    return ratio(race.median("batchwire"), race.median(key))


def text(options):
    folders = {"trial": corpora.text_shards(2 * CPUS, 0.25 if options.quick else 1), "all": text_corpus(options)}
    named = {name: (str(folder), corpora.documents_in_window(folder)) for name, folder in folders.items()}
    title = f"Parquet text, tokenized by GPT-2 and packed into rows of {ROW:,}, over whole epochs"
    result = Result(title, ["loader", "best setting", "thousand tokens/s"])
    race, lanes = _race(result, [_TEXT, TOKENIZER, DATASETS, ZEPHON, ZEPHON_STOCK], options, "all", corpora=named)
    result.rows = [[lane.label, describe(lane.setting), spread(lane.values(), ROW * ROWS / 1000)] for lane in lanes]
    _check_tokens(lanes)
    result.target("tokens a second, against Zephon", _against(race, "zephon"), "at least", 1.5)
    result.target("against Zephon with its own tokenizer call", _against(race, "zephon-stock"))
    result.target("against datasets", _against(race, "datasets"), "at least", 1)
    result.target("share of the tokenizer alone", _against(race, "tokenizer"), "at least", 0.85, "{:.0%}")
    return result


def _check_tokens(lanes):
    """All must have delivered the same tokens, but for the last part of a row, which Zephon drops."""
    turns = [(lane, turn) for lane in lanes for turn in lane.turns]
    most = max((turn["tokens"] for _, turn in turns), default=0)
    for lane, turn in turns:
        missing = most - turn["tokens"]
        require(missing < (ROW if lane.key.startswith("zephon") else 1), f"{lane.label} lost {missing:,} tokens.")
    sums = {turn["sum"] for _, turn in turns if "sum" in turn and turn["tokens"] == most}
    require(len(sums) <= 1, "The contenders delivered different tokens.")


def text_start(options):
    few = text_corpus(options)
    many = corpora.linked(few, 2 if options.quick else 3 * TEXT_WINDOW // corpora.stored_bytes(few) + 1)
    named = {"many": (str(many), corpora.documents_in_window(many))}
    title = f"The first batch of {corpora.stored_bytes(many) / 1e6:,.0f} MB of Parquet text"
    result = Result(title, ["loader", "quickest setting", "first batch, ms", "without listing and tokenizer, ms"])
    entrants = [_TEXT, DATASETS, ZEPHON, ZEPHON_STOCK]
    race, lanes = _race(result, entrants, options, "many", rounds=5, corpora=named, first_only=True)
    for lane in lanes:
        times = [spread(lane.values(figure), 1000) for figure in ("seconds", "after_preparing")]
        result.rows.append([lane.label, describe(lane.setting), *times])
    for key, figure, what, bound in [
        ("zephon", "seconds", "time to the first batch, against Zephon's", 1),
        ("zephon", "after_preparing", "against Zephon's without listing and tokenizer", None),
        ("zephon-stock", "seconds", "against Zephon's with its own tokenizer call", None),
        ("datasets", "seconds", "against datasets'", None),
    ]:
        result.target(what, ratio(race.median("batchwire", "seconds"), race.median(key, figure)), "at most", bound)
    return result


def tar(options):
    count, samples = 4 * CPUS, IMAGES * (1 if options.quick else max(1, round(5 * options.seconds)))
    folders = {"trial": corpora.tar_shards(2 * CPUS, IMAGES * (1 if options.quick else 2))}
    folders["all"] = corpora.tar_shards(count, samples)
    window = IMAGE_WINDOW * count * samples // corpora.stored_bytes(folders["all"])
    named = {name: (str(folder), window) for name, folder in folders.items()}
    title = "Tar shards of 500 x 375 JPEG images, resized to 256 and cropped to 224, over whole epochs"
    result = Result(title, ["loader", "best setting", "images/s"])
    race, lanes = _race(
        result, [replace(BATCHWIRE, target="tars:Batchwire"), WEBDATASET], options, "all", corpora=named
    )
    for lane in lanes:
        require(set(lane.values("images")) == {count * samples}, f"{lane.label} lost images.")
        result.rows.append([lane.label, describe(lane.setting), spread(lane.values(), IMAGES)])
    result.target("images a second, against WebDataset with workers", _against(race, "webdataset"), "at least", 1)
    return result
