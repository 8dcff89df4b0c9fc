// The fields of a batch or a sample: pictures by sample, token grids, texts, and a table of everything.

import { fill, h, visible, whole } from "./dom.js";
import { PAGE, pictureView, sampleView } from "./fields/gallery.js";
import { exact } from "./fields/numbers.js";
import {
  heading,
  loader,
  marking,
  pager,
  placeHead,
  reading,
  redraw,
  reveal,
  rowAt,
  sampleHead,
} from "./fields/parts.js";
import { summary } from "./fields/summary.js";
import { tokenView } from "./fields/tokens.js";

const FIELDS = 256; // In one answer.

/**
 * The views of a batch's or a sample's document. `more()` fetches more values, where there is any point. `fetch(query)`
 * repeats the document's request with more keys. `sampleLink(index)` is a sample's address. `markedRow` is scrolled to.
 */
export function fieldViews(first, options) {
  const root = h("div");
  const markedRow = (options.markedRow ?? "") === "" ? undefined : Number(options.markedRow);
  const load = loader(options, root, draw);
  const turn = (page) => load(page, page);

  function draw(doc, page) {
    const view = { ...options, markedRow, doc: { indices: [doc.index], ...doc } };
    redraw(root, views(view, page, turn));
    // By then the caller has put it on the page.
    requestAnimationFrame(() => reveal(root.querySelector(".marked")));
  }

  draw(first, {});
  const [start, stop] = samplesShown(first);
  const isPaged = first.groups || Object.values(first.fields).some((field) => field.thumbnails);
  if (isPaged && markedRow >= stop && markedRow < first.indices?.length)
    turn({ first_row: markedRow - (stop - start === PAGE ? markedRow % PAGE : 0) });
  return root;
}

const samplesShown = ({ rows: [start, stop] }) => [start, Math.min(stop, start + PAGE)];

function views(view, page, turn) {
  const { doc } = view;
  const shared = Object.entries(doc.fields).filter(([, field]) => !field.sample);
  const [start, stop] = samplesShown(doc);
  const panel = h("section.field.opened", { tabIndex: -1 });
  const load = loader(view, panel, (one, row, opener) => {
    for (const [path, { boxes }] of Object.entries(one.fields)) {
      const { format, relative } = doc.fields[path]?.boxes ?? {};
      // Many samples make a better guess than one.
      if (boxes?.guess && format) Object.assign(boxes, { format, relative });
    }
    fill(
      panel,
      opened({ ...view, doc: one }, row, () => (fill(panel), opener?.focus())),
    );
    panel.focus({ preventScroll: true });
    reveal(panel);
  });
  const open = (row) => load({ only_row: row, first_field: page.first_field }, row, document.activeElement);
  const samples = sampleView(view, start, stop, open);
  const turnSamples = (row) => turn({ ...page, first_row: row });
  return [
    classSource(view),
    samples,
    samples &&
      stop - start < doc.indices.length &&
      h("p.cut", pager("samples", start, stop, doc.indices.length, Math.max(stop - start, 1), turnSamples)),
    panel,
    pictureView(view),
    sequences(view, shared),
    summary(view, shared, doc.groups, open),
    morePages(doc, page, turn),
  ];
}

function classSource(view) {
  const { labels, labels_source: source, labels_guess: guess } = view.doc;
  if (!labels || !(guess || "index" in view.doc)) return null;
  const words = "index" in view.doc ? ["class ", h("span.label", visible(labels[0])), ", going by "] : "Classes go by ";
  return h("p.field.classes", reading([words, visible(source)], guess, "Give the pipeline its labels to be sure."));
}

/** All of one sample's own fields, and its pictures at a larger size. */
function opened(view, row, close) {
  const own = Object.entries(view.doc.fields).filter(([, field]) => field.sample);
  const head = h(
    "div.line",
    h("h3", `row ${row}`),
    sampleHead(view, row),
    h("button.end", { onclick: close }, "Close"),
  );
  const tokens = own.map(([path, field]) => field.tokens && tokenView(view, path, field));
  return [head, pictureView(view, row), tokens, own.length > 0 && summary(view, own)];
}

function morePages({ next_field: next, field_count: count }, page, turn) {
  const at = page.first_field ?? 0;
  const button = (name, target) =>
    h("button", { ariaLabel: name, onclick: () => turn({ ...page, first_field: target }) }, name);
  const words =
    count === null ? "There are more fields than can be read." : `Only some of the ${whole(count)} fields are shown.`;
  return (
    (at > 0 || next !== null) &&
    h(
      "p.line.cut",
      h("span.warn", words),
      at > 0 && button("Earlier fields", at - FIELDS),
      next !== null && button("Later fields", next),
    )
  );
}

/** Tokens, strings, and the lists that default collation turned into one field for each of their items. */
function sequences(view, fields) {
  const lists = Map.groupBy(fields, ([, field]) => field.shape.length === 1 && field.samples?.list);
  return fields.map(([path, field]) => {
    const items = field.shape.length === 1 && field.samples?.list && lists.get(field.samples.list);
    if (items) return items[0][0] === path && listView(view, field.samples.list, items);
    if (field.tokens) return tokenView(view, path, field);
    if (field.dtype !== "str" || field.shape.length !== 1) return null;
    const lines = field.values.map((text) => visible(text));
    return h("section.field", heading(path, field), textRows(view, field, lines), field.truncated && cutNotice(view));
  });
}

function listView(view, path, items) {
  const first = items[0][1];
  const lines = first.values.map((_, place) =>
    items.map(([, field]) => [h("span.item", exact(field.values[place], field.dtype)), " "]),
  );
  const words = reading(
    `each sample's list, which the batch holds as the fields ${visible(items[0][0])} to ${visible(items.at(-1)[0])}`,
  );
  const isCut = items.some(([, field]) => field.truncated);
  return h(
    "section.field",
    h("div.line", h("h3", visible(path)), words),
    textRows(view, first, lines),
    isCut && cutNotice(view),
  );
}

function textRows(view, field, lines) {
  const rows = lines.map((line, place) =>
    h(marking("tr", view, rowAt(field, place)), h("th", h("div", placeHead(view, field, place))), h("td.text", line)),
  );
  return h("div.grid", { tabIndex: 0 }, h("table.text", h("tbody", rows)));
}

const cutNotice = ({ more }) =>
  h("p.line.muted.cut", "Only a part is shown.", more && h("button", { onclick: more }, "Show more"));
