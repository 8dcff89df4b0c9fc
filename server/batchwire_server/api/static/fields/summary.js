// The table of all fields, from which each one's values can be opened.

import { counted, h, percent, shape, visible, whole } from "../dom.js";
import { explore } from "./explorer.js";
import { exact, firstValues } from "./numbers.js";
import { guessMark, sampleName } from "./parts.js";

const HEADINGS = ["field", "dtype", "shape", "min", "max", "NaNs", "padding", "values"];
const MOST_NAMED = 8; // Samples with NaNs, until all are asked for.

/** `groups` are the fields that every sample has one of, and `open(row)` shows a sample's. */
export function summary(view, fields, groups = {}, open = undefined) {
  const panel = h("section.field.explorer");
  const rows = [
    ...fields.map(([path, field]) => {
      const show = (kind) => explore(view, panel, path, field, kind);
      const jump = (kind, noun, text) =>
        h("button.link.bad", { ariaLabel: `Find the first ${noun} in ${path}`, onclick: () => show(kind) }, text);
      const nans = [
        field.nans ? jump("nans", "NaN", whole(field.nans)) : field.nans,
        field.infinities > 0 && [" ", jump("infinities", "infinity", `+ ${whole(field.infinities)} ∞`)],
      ];
      return row(
        path,
        field,
        nans,
        h("button.link", { ariaLabel: `Values of ${path}`, onclick: () => show() }, firstValues(field) || "(none)"),
      );
    }),
    ...Object.entries(groups).map(([path, group]) => {
      const nans = [
        group.nans ? h("span.bad", whole(group.nans)) : group.nans,
        group.infinities > 0 && h("span.bad", ` + ${whole(group.infinities)} ∞`),
      ];
      const words = group.nonfinite_rows
        ? nonfinite(view, group.nonfinite_rows, open)
        : `in ${counted(group.count, "sample")}: open one to see them`;
      return row(
        path,
        group,
        nans,
        h(
          "span.muted.prose",
          words,
          group.guess && [" ", guessMark("Only shapes say that each item is one sample's.")],
        ),
      );
    }),
  ];
  const head = h(
    "tr",
    HEADINGS.map((name, place) => h(place > 2 && place < 7 ? "th.number" : "th", name)),
  );
  return [h("div.scroll.field.fields", h("table.summary", h("thead", head), h("tbody", rows))), panel];
}

function nonfinite(view, rows, open, most = MOST_NAMED) {
  const buttons = rows
    .slice(0, most)
    .map((one) => [" ", h("button.link.bad", { onclick: () => open(one) }, sampleName(view, one))]);
  const onclick = () => list.replaceWith(nonfinite(view, rows, open, Infinity));
  const list = h(
    "span",
    "not finite in",
    buttons,
    rows.length > most && [" ", h("button.link", { onclick }, `and ${whole(rows.length - most)} more`)],
  );
  return list;
}

function row(path, field, nans, values) {
  const { padding } = field;
  return h(
    "tr",
    h("td", h("code", visible(path))),
    h("td", field.dtype),
    h("td", shape(field.shape.map((extent) => extent ?? "…"))),
    [field.min, field.max].map((end) => h("td.number", exact(end ?? "", field.dtype))),
    h("td.number.muted", nans),
    h(
      "td.number",
      { title: padding ? `going by ${padding.source}` : "" },
      padding && [percent(padding.share), padding.guess && [" ", guessMark()]],
    ),
    h("td.values", values),
  );
}
