// Pictures, and fields that each belong to one sample, grouped by sample.

import { fill, h, visible, whole } from "../dom.js";
import { FORMATS, tile } from "./drawing.js";
import { firstValues } from "./numbers.js";
import { heading, marking, outline, reading, sampleHead, sampleName, titled } from "./parts.js";

export const PAGE = 64; // Samples that have pictures in one answer.
const MOST_LINES = 12; // Of one sample's fields, until it is opened.
const hidden = new Set(); // Layers that are switched off. Like the formats, they stay from step to step.
const formats = new Map(); // What the reader chose in place of a guess.

const about = (field) => field.picture ?? field.mask ?? field.boxes;
const groupOf = (path, field) => field.sample?.group ?? path;
/** Boxes that each have a field of their own, in a list of objects, are one layer. */
const layerOf = (path, field) =>
  field.boxes ? groupOf(path, field).replace(/(?<=\*.*\.)\d+(?=\.|$)/g, "*") : groupOf(path, field);
const isOfSamples = (field) => Boolean(field.sample || about(field)?.rows);
const formatKey = (view, layer) => `${view.doc.dataset} ${layer}`;

/** The places in a field's thumbnails or boxes that show this row. With no row, those that are no sample's. */
function placesFor(field, row) {
  const { rows, values } = about(field);
  if (rows) return rows.flatMap((one, place) => (one === row ? [place] : []));
  return field.sample?.row === row ? [...(values ?? field.thumbnails ?? []).keys()] : [];
}

function tiles(view, fields, row, isLarge) {
  const here = fields.filter(([, field]) => about(field) && placesFor(field, row).length);
  return here.flatMap(([path, field]) => {
    if (field.boxes || field.mask?.on) return [];
    const layers = here.filter(([name, one]) => about(one).on === path && !hidden.has(layerOf(name, one)));
    const masks = layers.flatMap(([, one]) => (one.mask ? one.thumbnails[placesFor(one, row)[0]] : []));
    const sets = layers.flatMap(([name, one]) => {
      if (!one.boxes) return [];
      const [place] = placesFor(one, row);
      const { format, relative, guess, values, labels } = one.boxes;
      return {
        format: (guess && formats.get(formatKey(view, layerOf(name, one)))) || format,
        relative,
        boxes: values[place],
        labels: labels?.[place],
      };
    });
    const places = placesFor(field, row).slice(0, isLarge || row === undefined ? PAGE : 1);
    return places.map((place) =>
      tile({ src: field.thumbnails[place], alt: titled(path), size: about(field).size }, masks, sets, isLarge),
    );
  });
}

/** A line for each kind of picture, mask and box: how it was read, and a switch for those that lie on a picture. */
function legend(view, fields, draw) {
  const layers = Map.groupBy(
    fields.filter(([, field]) => about(field)),
    ([path, field]) => layerOf(path, field),
  );
  return [...layers].map(([layer, members]) => {
    const field = members[0][1];
    const all = members.map(([, one]) => one);
    const toggle = () => (hidden.delete(layer) || hidden.add(layer), draw());
    const shown =
      about(field).on &&
      h(
        "label",
        h("input", { type: "checkbox", checked: !hidden.has(layer), onchange: toggle, ariaLabel: `Draw ${layer}` }),
        " draw",
      );
    const words = field.boxes ? boxWords(view, layer, all, draw) : field.mask ? maskWords(field) : pictureWords(all);
    const lost =
      !field.boxes &&
      all.some((one) => (one.thumbnails?.length ?? 0) < Math.min(about(one).count, about(one).rows ? 1 : PAGE));
    return heading(
      layer,
      { ...field, ...view.doc.groups?.[field.sample?.group] },
      words,
      lost && h("span.warn", "some are left out: open a sample"),
      shown,
    );
  });
}

function pictureWords(all) {
  const { guess, count, rows } = all[0].picture;
  return [
    guess && reading("read as pictures", true, "Only its shape says so."),
    all.some((one) => one.picture.stretched) && reading("stretched to fit, so colours are approximate"),
    !rows && count > PAGE && reading(`the first ${PAGE} of ${whole(count)}`),
  ];
}

const maskWords = ({ mask }) =>
  reading("masks, with a colour for each class or object", mask.guess, "Only its name, shape and values say so.");

function boxWords(view, layer, all, draw) {
  const { format, relative, guess } = all[0].boxes;
  const key = formatKey(view, layer);
  const options = Object.keys(FORMATS).map((name) =>
    h("option", { selected: name === (formats.get(key) ?? format) }, name),
  );
  const choice = h(
    "select",
    { ariaLabel: `Format of ${layer}`, onchange: ({ target }) => (formats.set(key, target.value), draw()) },
    options,
  );
  const differs = ({ boxes }) => String(boxes.canvas) !== String(view.doc.fields[boxes.on].picture.size);
  return [
    reading(
      ["boxes as ", guess ? choice : format, relative && " in shares of the picture"],
      guess,
      "A plain tensor does not say its format.",
    ),
    all.some(differs) && h("span.warn", "their canvas_size is not the picture's size"),
    all.some(({ boxes }) => boxes.values.some((one) => one.length < boxes.count)) &&
      h("span.warn", "only the first are drawn"),
  ];
}

function pictured(view, fields, cards) {
  const grid = h("div.pictures", { tabIndex: 0 });
  const draw = () => fill(grid, cards());
  draw();
  return h("section.field", h("div.legend", legend(view, fields, draw)), grid);
}

/** Large pictures of one sample, or with no row, the pictures that are no one sample's. */
export function pictureView(view, row) {
  const fields = Object.entries(view.doc.fields).filter(([, field]) => about(field) && placesFor(field, row).length);
  if (!fields.length) return null;
  const isLarge = row !== undefined || "index" in view.doc;
  return pictured(view, fields, () =>
    tiles(view, fields, row, isLarge).map((one) => h(isLarge ? "figure.large" : "figure", one)),
  );
}

/** The samples from `start` to `stop`, as cards if they have pictures, or as rows. `open(row)` shows all of one. */
export function sampleView(view, start, stop, open) {
  const fields = Object.entries(view.doc.fields).filter(([, field]) => isOfSamples(field));
  if (!fields.length) return null;
  const rows = Array.from({ length: stop - start }, (_, place) => start + place);
  const opener = (row, ...children) =>
    h("button.open", { ariaLabel: `Open ${sampleName(view, row)}`, onclick: () => open(row) }, children);
  if (fields.some(([, field]) => field.thumbnails)) {
    const card = (row) =>
      h(
        marking("figure", view, row),
        opener(row, tiles(view, fields, row, false)),
        h("figcaption", sampleHead(view, row)),
      );
    return pictured(view, fields, () => rows.map(card));
  }
  const own = Map.groupBy(fields, ([, field]) => field.sample?.row);
  const line = ([path, field]) =>
    h(
      "div",
      h("code.muted", { title: outline(field) }, visible(groupOf(path, field))),
      " ",
      field.tokens?.text ? visible(field.tokens.text[0]) + (field.truncated ? " …" : "") : firstValues(field, 400),
    );
  const body = rows.map((row) => {
    const lines = own.get(row) ?? [];
    const left = lines.length > MOST_LINES && h("div.muted", `and ${whole(lines.length - MOST_LINES)} more fields`);
    return h(
      marking("tr", view, row),
      h("th", h("div", sampleHead(view, row), opener(row, "open"))),
      h("td.text", lines.slice(0, MOST_LINES).map(line), left),
    );
  });
  const guess =
    fields.some(([, field]) => field.sample?.guess) &&
    reading("taken to be in the samples' order", true, "The collate function changed these values.");
  return h(
    "section.field",
    h("div.line", h("h3", "by sample"), guess),
    h("div.grid", { tabIndex: 0 }, h("table.text", h("tbody", body))),
  );
}
