"""The views of a batch's fields, on batches that are easy to show wrongly."""

import io
import re

import numpy as np
import pytest
import torch
from PIL import Image

from batchwire_server.cli.peek.fields import exact
from tests.support.apps.previewed import JAPANESE, TIMESTAMPS
from tests.support.browser import FLAGS, settle, visiting
from tests.support.loading import Server

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect


NAMES = (
    "numbers detection typed photos indexed unlabelled transposed listed time_first longest_first categories prepadded "
    "japanese features volumes long_rows wide chats pairs packed_chats registered flowing"
)


@pytest.fixture(scope="module")
def server():
    with Server(*(f"tests.support.apps.previewed:{name}" for name in NAMES.split()), "--workers", 1, *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def tab(browser, proxy):
    with visiting(browser, proxy) as visit:
        page = visit()
        expect(page.locator(".summary")).to_be_visible()
        yield page


@pytest.fixture
def show(tab):
    """Opens a dataset's batch in the one tab, which saves a login for each."""

    def show(name, **more):
        link = "&".join(f"{key}={value}" for key, value in {"dataset": name, **more}.items())
        tab.locator(".summary").evaluate_all("tables => tables.forEach((one) => one.remove())")
        tab.evaluate("link => { location.hash = link }", link)
        expect(tab.locator(".summary")).to_be_visible()
        settle(tab)
        return tab

    return show


def field_row(within, path):
    return within.locator(".summary tbody tr").filter(has=within.page.get_by_text(path, exact=True))


def colours(tile, *points):
    """As they are on the screen, at these pixels of a picture 96 wide and 64 high."""
    tile.locator("img").evaluate_all("all => Promise.all(all.map((one) => one.decode()))")
    image = Image.open(io.BytesIO(tile.screenshot())).convert("RGB")
    scale = image.width / 96
    return [image.getpixel((x * scale, (y + 16) * scale)) for x, y in points]


def corners(polygon):
    return sorted(np.array(re.split("[ ,]", polygon.get_attribute("points")), float).round().reshape(4, 2).tolist())


def test_all_of_a_detection_batch_is_reached_by_sample_on_a_short_page(show):
    page = show("detection")
    expect(page.locator("figure")).to_have_count(64)
    expect(page.locator("figure polygon")).to_have_count(64)
    expect(page.locator(".summary tbody tr")).to_have_count(8)
    expect(page.locator("#lengths")).to_contain_text("images")
    assert page.evaluate("document.documentElement.scrollHeight") < 3000
    page.get_by_label("Open #63").click()
    opened = page.locator(".opened")
    expect(opened.locator(".summary tbody tr")).to_have_count(8)
    for path, values in {"boxes": "31 16 71 48", "image_id": "1063", "file": "scene-63.jpg"}.items():
        expect(field_row(opened, f"1.63.{path}").locator(".values")).to_have_text(values)
    expect(opened.locator("svg text")).to_have_text("card")


def test_masks_and_boxes_lie_on_their_objects_and_a_guessed_format_can_be_changed(show):
    page = show("detection", batch_size=2)
    tile = page.locator(".tile").first
    inside, outside = colours(tile, (28, 32), (80, 32))
    assert inside[0] > 240 > 170 > inside[1] and outside[0] < 20 and 110 < outside[2] < 145
    assert corners(tile.locator("polygon")) == [[8, 16], [8, 48], [48, 16], [48, 48]]
    expect(page.locator(".legend .line", has_text="boxes as").locator(".guess")).to_be_visible()
    page.get_by_label("Format of 1.*.boxes").select_option("XYWH")
    assert corners(tile.locator("polygon"))[-1] == [56, 64]
    page.get_by_label("Draw 1.*.masks").uncheck()
    assert min(colours(tile, (28, 32))[0]) > 240
    page.get_by_label("Draw 1.*.masks").check()


def test_samples_past_the_first_page_and_their_nans_are_reached(show):
    page = show("detection", batch_size=80)
    page.get_by_label("Later samples").click()
    expect(page.locator("figcaption")).to_have_text([f"#{index}" for index in range(64, 80)])
    page.locator(".summary").get_by_role("button", name="#70").click()
    page.get_by_label("Find the first NaN in 1.70.area").click()
    expect(page.locator(".found")).to_have_text("NaN")


def test_torchvisions_types_need_no_guess(show):
    page = show("typed")
    upright, turned = page.locator(".tile").first.locator("polygon").all()
    assert corners(upright) == corners(turned) == [[8, 16], [8, 48], [48, 16], [48, 48]]
    expect(page.locator("img.mask")).to_have_count(2)
    expect(page.locator("#batch .guess")).to_have_count(0)


def test_numbers_are_exact(show):
    page = show("numbers", batch_size=12)
    expect(field_row(page.locator("main"), "loss").locator("td.number")).to_contain_text(["0.99996", "12345.678"])
    page.get_by_label("Values of time").click()
    expect(page.locator(".explorer td")).to_have_text(list(map(str, TIMESTAMPS)))
    page.get_by_label("Values of loss").click()
    expect(page.locator(".explorer td")).to_have_text(["12345.678", "0.99996"] * 12)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_page_and_peek_give_the_same_digits(tab, dtype):
    values = torch.frombuffer(bytearray(np.random.default_rng(0).bytes(2000)), dtype=getattr(torch, dtype))
    values = values[values.isfinite()]
    script = "async ([all, dtype]) => { const { exact } = await import('./static/fields/numbers.js'); "
    texts = tab.evaluate(script + "return all.map((one) => exact(one, dtype)) }", [values.tolist(), dtype])
    assert torch.equal(torch.tensor(list(map(float, texts)), dtype=values.dtype), values)
    assert list(map(len, map(_digits, texts))) == [len(_digits(exact(value, dtype))) for value in values.tolist()]


def _digits(text):
    return text.partition("e")[0].replace(".", "").strip("-0")


def test_the_class_is_the_true_one_or_marked_as_a_guess(show):
    expect(show("indexed").locator("figcaption")).to_have_text(["#0cat", "#1bee", "#2ant"])
    page = show("unlabelled")
    expect(page.locator(".label.guessed")).to_have_text(["7", "8", "9"])
    expect(page.locator(".classes")).to_have_text("Classes go by field 1 guess")


@pytest.mark.parametrize("name", ["transposed", "listed"])
def test_a_list_of_words_stays_with_its_sample(show, name):
    rows = [re.compile(r"^#0.*red\W+apple\s*$"), re.compile(r"^#1.*green\W+pear\s*$")]
    expect(show(name).locator(".grid tr")).to_have_text(rows)


def test_padding_is_right_or_absent_or_marked_as_a_guess(show):
    page = show("time_first")
    expect(page.locator("#batch-facts")).to_contain_text("40% lost to padding")
    expect(page.locator(".grid .length")).to_have_text(["3", "12", "5", "9"])
    expect(page.locator("#batch .guess")).to_have_count(0)
    expect(show("longest_first").locator(".grid .index")).to_have_text(["#1", "#3", "#2", "#0"])
    expect(show("categories").locator("#batch")).not_to_contain_text("%")
    show("prepadded")
    expect(page.locator("#batch-facts")).to_contain_text("25% lost to padding guess")
    expect(page.locator(".field .line")).to_contain_text("25% padding, going by 0s at row ends guess")


def test_a_streams_rows_are_named_as_draws_and_its_fields_open_too(show):
    page = show("flowing", limit=24)
    expect(page.locator(".grid span.index")).to_have_text(["draw 1", "draw 3"])
    expect(page.locator("#batch-facts")).to_contain_text("40% lost to padding")
    page.get_by_label("Later rows").click()
    expect(page.locator(".grid span.index")).to_have_text(["draw 2", "draw 0"])


def test_values_can_be_read_on_a_phone(show):
    page = show("numbers", step=0)
    size = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    boxes = [cell.bounding_box() for cell in page.locator(".summary td:visible").all()]
    page.set_viewport_size(size)
    assert len(boxes) == 14 and all(box["x"] + box["width"] <= 360 for box in boxes)


def test_japanese_through_a_byte_level_tokenizer_is_the_text(show):
    page = show("japanese", batch_size=1)
    page.get_by_role("button", name="text", exact=True).click()
    expect(page.locator(".grid td")).to_have_text(JAPANESE)
    page.get_by_role("button", name="tokens", exact=True).click()
    assert "".join(page.locator(".grid td").all_text_contents()) == JAPANESE


def test_a_nan_is_jumped_to(show):
    page = show("features")
    page.get_by_label("Find the first NaN in value").click()
    expect(page.locator(".found")).to_be_in_viewport()
    row = page.locator("tr:has(.found)")
    expect(row.locator(".index")).to_have_text("#25")
    expect(row.locator("td")).to_have_text([str(2500 + place) if place != 7 else "NaN" for place in range(40)])


def test_any_part_of_a_large_tensor_is_reached(show):
    page = show("volumes")
    explorer = page.locator(".explorer")
    page.get_by_label("Find the first infinity in volume").click()
    expect(explorer).to_contain_text("infinity 1 of 2, at [0, 3, 299, 199]")
    expect(page.locator(".found")).to_have_text("-Infinity")
    page.get_by_label("Previous NaN").click()
    expect(explorer).to_contain_text("NaN 80 of 80, at [1, 4, 250, 139]")
    page.get_by_label("Start in dimension 2").fill("17")
    page.keyboard.press("Enter")
    expect(explorer.locator("td").first).to_have_text(str(4 * 300 * 200 + 17 * 200 + 128))


def test_later_rows_and_later_fields_are_reached(show):
    page = show("long_rows")
    page.get_by_label("Later rows").click()
    expect(page.locator(".grid .index")).to_have_text([f"#{index}" for index in range(8, 16)])
    show("wide").get_by_label("Later fields").click()
    expect(page.locator(".summary .values").last).to_have_text("299 300")


def test_chats_pairs_and_packed_rows_show_what_is_learnt(show):
    page = show("chats")
    assert "".join(page.locator("tr td.learnt").all_text_contents()) == " Answer Answer!"
    expect(show("pairs").locator(".grid th")).to_contain_text(["#0chosen", "#1chosen", "#0rejected", "#1rejected"])
    show("packed_chats").get_by_role("button", name="text", exact=True).click()
    expect(page.locator("td .learnt")).to_have_text([" Answer", " Answer!"])
    expect(page.locator("td .starts")).to_have_text(["Question 0?", "Question 1?"])
    page.get_by_role("button", name="tokens", exact=True).click()


def test_a_registered_class_with_nested_and_sparse_tensors(show):
    page = show("registered")
    expect(page.locator(".grid tr").first).to_contain_text("parts.ragged.* 1 2 3")
    expect(field_row(page.locator("main"), "parts.sparse.indices")).to_contain_text("0 1 2 | 0 1 2")


def test_one_sample_has_the_same_views(show):
    page = show("photos", sample=1)
    expect(page.locator(".classes")).to_have_text("class night, going by the pipeline's labels")
    assert corners(page.locator("figure.large polygon")) == [[50, 16], [50, 48], [90, 16], [90, 48]]
    inside, outside = colours(page.locator(".tile"), (28, 32), (70, 32))
    assert inside[0] > 100 > 20 > outside[0]
    show("features", sample=25).get_by_label("Find the first NaN in value").click()
    expect(page.locator(".explorer")).to_contain_text("NaN 1 of 1, at [7]")


@pytest.mark.parametrize(("name", "size", "row"), [("long_rows", 32, 21), ("detection", 80, 77)])
def test_a_linked_row_is_marked_although_it_is_not_among_the_first(show, name, size, row):
    marked = show(name, batch_size=size, row=row).locator("#batch-fields .marked")
    expect(marked.get_by_role("link")).to_have_text(f"#{row}")
    expect(marked).to_be_in_viewport()
