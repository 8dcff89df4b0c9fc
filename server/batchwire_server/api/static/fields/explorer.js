// Any part of one field, a block at a time, and the way to each of its NaNs and infinities.

import { h, whole } from "../dom.js";
import { exact } from "./numbers.js";
import { heading, loader, marking, placeHead, redraw, reveal, rowAt, sampleHead } from "./parts.js";

const [ROWS, COLUMNS] = [32, 64];
const LIMIT = 2 ** 17; // Values, which also bounds the text: a long string fits.
const LISTED = 16; // Places of NaNs in one answer.
const NOUNS = { nans: "NaN", infinities: "infinity" };

/** Fills `panel`. With `kind`, "nans" or "infinities", it begins at the first of those. */
export function explore(view, panel, path, first, kind) {
  const { shape } = first;
  const hasBlocks = shape.length > 0 && Array.isArray(first.values); // A sparse tensor is only described.
  const sizes = shape.map((_, axis) =>
    axis === Math.max(0, shape.length - 2) ? ROWS : axis === shape.length - 1 ? COLUMNS : 1,
  );
  const query = { field: path, limit: LIMIT, rich: false };
  const lists = { nans: { from: 0, places: first.nans_at }, infinities: { from: 0, places: first.infinities_at } };
  const load = loader(view, panel, (doc, found) => draw(doc.fields[path], found));

  function go(at, found) {
    const starts = at.map((start, axis) => Math.max(0, Math.min(start, shape[axis] - 1)));
    load(
      {
        ...query,
        window: hasBlocks ? starts.map((start, axis) => `${start}:${start + sizes[axis]}`).join(",") : undefined,
      },
      found,
    );
  }

  const list = loader(view, panel, (doc, name, from, number) => {
    lists[name] = { from, places: doc.fields[path][`${name}_at`] };
    jump(name, number);
  });

  function jump(name, number) {
    const place = lists[name].places[number - lists[name].from];
    if (place)
      return go(
        place.map((at, axis) => at - (at % sizes[axis])),
        { name, number, place },
      );
    const from = number - (number % LISTED);
    list({ ...query, limit: 1, skip_nonfinite: from }, name, from, number);
  }

  function finder(name, found) {
    const [count, noun] = [first[name], NOUNS[name]];
    if (!count) return null;
    const now = found?.name === name ? found.number : -1;
    const step = (word, sign, number) =>
      h("button", { ariaLabel: `${word} ${noun}`, onclick: () => jump(name, (number + count) % count) }, sign);
    const words =
      now < 0
        ? `${noun}: ${whole(count)}`
        : `${noun} ${whole(now + 1)} of ${whole(count)}, at [${found.place.join(", ")}]`;
    return h(
      "span.pager",
      step("Previous", "←", Math.max(now, 0) - 1),
      h("span.bad", words),
      step("Next", "→", now + 1),
    );
  }

  function mover(starts, axis) {
    if (shape[axis] <= sizes[axis]) return null;
    const move = (start) => go(starts.with(axis, start));
    const arrow = (word, sign, start, disabled) =>
      h("button", { ariaLabel: `${word} in dimension ${axis}`, disabled, onclick: () => move(start) }, sign);
    const onchange = ({ target }) => move(Math.trunc(target.valueAsNumber) || 0);
    const input = h("input", {
      type: "number",
      min: 0,
      max: shape[axis] - 1,
      value: starts[axis],
      ariaLabel: `Start in dimension ${axis}`,
      onchange,
    });
    const [back, on] = [starts[axis] - sizes[axis], starts[axis] + sizes[axis]];
    const sample = sizes[axis] === 1 && first.samples?.axis === axis && placeHead(view, first, starts[axis]);
    return h(
      "span.pager",
      h("span.muted", `dimension ${axis}`),
      arrow("Back", "←", back, !starts[axis]),
      input,
      arrow("On", "→", on, on >= shape[axis]),
      sample,
    );
  }

  function draw(field, found) {
    const starts = field.window?.map(([start]) => start) ?? shape.map(() => 0);
    const close = h("button.end", { onclick: () => redraw(panel) }, "Close");
    redraw(
      panel,
      heading(
        path,
        { ...first, samples: first.samples && { ...first.samples, axis: 0 } },
        sampleHead(view, first.sample?.row),
        close,
      ),
      h(
        "div.line",
        hasBlocks && shape.map((_, axis) => mover(starts, axis)),
        Object.keys(NOUNS).map((name) => finder(name, found)),
      ),
      hasBlocks
        ? block(view, field, starts, found?.place)
        : h("pre.value", exact(field.values, field.dtype), field.truncated && " … (cut)"),
    );
    reveal(panel);
    reveal(panel.querySelector(".found"));
  }

  if (kind) jump(kind, 0);
  else if (first.truncated || (hasBlocks && shape.some((extent, axis) => extent > sizes[axis]))) go(shape.map(() => 0));
  else draw(first);
}

/** The last two dimensions as a table, with their indices, and the samples where a dimension runs over them. */
function block(view, field, starts, found) {
  const depth = field.shape.length;
  const rows = depth === 1 ? field.values.map((value) => [value]) : field.values.flat(depth - 2);
  const down = Math.max(0, depth - 2);
  const [top, left] = [starts[down], depth === 1 ? 0 : starts.at(-1)];
  const label = (axis, place) =>
    h("div", h("span.length", place), field.samples?.axis === axis && placeHead(view, field, place));
  const isText = field.dtype === "str";
  const body = rows.map((values, row) => {
    const cells = values.map((value, column) => {
      const isFound = found?.[down] === top + row && (depth === 1 || found.at(-1) === left + column);
      const isBad = !isText && /NaN|Infinity/.test(value);
      return h(`td${isText ? ".text" : ""}${isBad ? ".bad" : ""}${isFound ? ".found" : ""}`, exact(value, field.dtype));
    });
    return h(
      marking("tr", view, field.samples?.axis === down ? rowAt(field, top + row) : undefined),
      h("th", label(down, top + row)),
      cells,
    );
  });
  const head =
    depth > 1 &&
    h(
      "thead",
      h(
        "tr",
        h("th"),
        rows[0]?.map((_, column) => h("th", label(depth - 1, left + column))),
      ),
    );
  return h("div.grid", { tabIndex: 0 }, h(isText ? "table.text" : "table.ids", head, h("tbody", body)));
}
