// One batch's fields: token grids, thumbnails, texts, and a table of everything.

import { bar, fill, h, percent, problem, shape, visible, whole } from "./dom.js";

const MOST_VALUES = 512; // In a row of the table that has been opened.
let mode = "tokens"; // Stays the same from step to step.

/**
 * The views of a batch's or a sample's document. `more()` fetches more values, where there is any point. `fetch(query)`
 * repeats the document's request with more keys. `sampleLink(index)` is a sample's address. `markedRow` is scrolled to.
 */
export function fieldViews(batch, { more, fetch, sampleLink, markedRow }) {
  batch = { indices: [], ...batch };
  const fields = Object.entries(batch.fields);
  const views = fields.map(([path, field]) => {
    const texts = field.dtype === "str" && field.shape.length === 1;
    const view = field.tokens ? tokens : field.thumbnails ? pictures : texts ? strings : null;
    if (!view) return null;
    const heading = h("div.line", h("h3", /^\d+$/.test(path) ? `field ${path}` : visible(path)), h("span.muted", `${field.dtype} · ${shape(field.shape)}`));
    const body = view(field, batch, heading);
    const cut = field.truncated && !field.thumbnails;
    const notice = cut && h("p.line.muted.cut", "Only a part is shown.", more && h("button", { onclick: more }, "Show more"));
    return h("section.field", heading, body, notice);
  });
  return [views, summary(fields)];
}

/** The cells that say which sample a row is, where rows are samples. */
function rowHead(field, batch, row) {
  if (field.shape[0] !== batch.indices.length) return [];
  const label = batch.labels?.[row];
  return [h("span.index", `#${batch.indices[row]}`), label && h("span.label", { title: label }, visible(label))];
}

function tokens(field, batch, heading) {
  const { real, pieces, text, tags, error } = field.tokens;
  const ids = field.shape.length === 1 ? [field.values] : field.values;
  const modes = pieces ? ["tokens", "ids", "text"] : ["ids"];
  const cell = (row, place, decoded) => {
    const id = ids[row][place];
    if (!real[row][place]) return h("td.pad", { title: `padding, id ${id}` }, decoded ? "" : id);
    const piece = pieces && visible(pieces[row][place]);
    return h("td", { title: decoded ? `id ${id}` : (piece ?? "") }, decoded ? piece : id, tags && h("small", visible(tags[row][place] ?? "")));
  };
  const [grid, buttons] = [h("div.grid", { tabIndex: 0 }), h("span.modes.end")];
  const draw = () => {
    const now = modes.includes(mode) ? mode : "ids";
    const rows = real.map((flags, row) => {
      const length = flags.reduce((sum, flag) => sum + flag, 0);
      const complete = flags.length === field.shape.at(-1);
      const meter = complete && [bar(length / flags.length, "fill"), h("span.length", whole(length))];
      const cells = now === "text" ? h("td.text", visible(text[row])) : flags.map((_, place) => cell(row, place, now === "tokens"));
      return h("tr", h("th", h("div", rowHead(field, batch, row), meter)), cells);
    });
    fill(grid, h(`table.${now}`, h("tbody", rows)));
    const button = (name) => h("button", { ariaPressed: String(name === now), onclick: () => ((mode = name), draw()) }, name);
    fill(buttons, modes.length > 1 && modes.map(button));
  };
  draw();
  if (field.padding) {
    heading.append(h("span.muted", h("span.swatch"), `${percent(field.padding.share)} padding, going by ${visible(field.padding.source)}`));
  }
  heading.append(buttons);
  return [error && problem(error), grid];
}

function pictures(field, batch) {
  const stacked = field.shape[0] === batch.indices.length && field.shape.length >= 3 && (field.shape.length === 4 || field.thumbnails.length > 1);
  const left = stacked ? field.shape[0] - field.thumbnails.length : 0;
  const figures = field.thumbnails.map((src, row) =>
    h("figure", h("img", { src, alt: `picture ${row}` }), stacked && h("figcaption", rowHead(field, batch, row))),
  );
  return [h("div.pictures", figures), left > 0 && h("p.muted.cut", `and ${whole(left)} more`)];
}

function strings(field, batch) {
  const rows = field.values.map((text, row) => h("tr", h("th", h("div", rowHead(field, batch, row))), h("td.text", visible(text))));
  return h("div.grid", { tabIndex: 0 }, h("table.text", h("tbody", rows)));
}

function value(item) {
  if (typeof item !== "number" || Number.isInteger(item)) return visible(item);
  return String(Number(item.toPrecision(4)));
}

function values(field) {
  const rows = field.shape.length > 1 ? field.values.flat(field.shape.length - 2) : [field.shape.length ? field.values : [field.values]];
  let [room, cut] = [MOST_VALUES, field.truncated];
  const lines = [];
  for (const row of rows) {
    cut ||= row.length > room;
    if (room > 0) lines.push(row.slice(0, room).map(value).join(" "));
    room -= row.length;
  }
  return h("details", h("summary", lines.join(" | ").slice(0, 200)), h("pre", lines.join("\n"), cut && "\n… (cut)"));
}

function summary(fields) {
  const headings = ["field", "dtype", "shape", "min", "max", "NaNs", "padding", "values"];
  const rows = fields.map(([path, field]) =>
    h(
      "tr",
      h("td", h("code", visible(path))),
      h("td", field.dtype),
      h("td", shape(field.shape)),
      [field.min, field.max].map((end) => h("td.number", value(end ?? ""))),
      h(field.nans ? "td.number.bad" : "td.number.muted", field.nans === undefined ? "" : whole(field.nans)),
      h("td.number", field.padding && percent(field.padding.share)),
      h("td.values", values(field)),
    ),
  );
  const head = h("tr", headings.map((name, place) => h(place > 2 && place < 7 ? "th.number" : "th", name)));
  return h("div.scroll.field", h("table.summary", h("thead", head), h("tbody", rows)));
}
