// The pieces that all views of fields share. A `view` is a document with the options that `fieldViews` was given.

import { counted, fill, h, problem, shape, visible, whole } from "../dom.js";

export const titled = (path) => (/^\d+$/.test(path) ? `field ${path}` : visible(path));

export const guessMark = (why = "") => h("span.pill.guess", { title: why }, "guess");

/** Words that say how something was read, with the mark of a guess if it is one. */
export const reading = (words, guess, why) => h("span.muted", words, guess && [" ", guessMark(why)]);

export const outline = (field) =>
  [field.dtype, shape(field.shape.map((extent) => extent ?? "…"))].filter(Boolean).join(" · ");

export function heading(path, field, ...more) {
  const placed = field.samples ?? field.sample;
  const words =
    placed?.axis === 1
      ? "time first, shown with a row for each sample"
      : placed?.guess && "taken to be in the samples' order";
  const why = "The collate function changed these values, so only their shape says which sample they belong to.";
  const leftOut = placed?.left_out && h("span.warn", `leaves out ${counted(placed.left_out, "sample")}`);
  return h(
    "div.line",
    h("h3", titled(path)),
    h("span.muted", outline(field)),
    words && reading(words, placed.guess, why),
    leftOut,
    more,
  );
}

/** The row, in the batch's `indices`, of the sample at this place along a field. */
export const rowAt = (field, place) => field.samples && (field.samples.order?.[place] ?? place);

/** A streamed sample has no index, only the number of its draw. */
export const sampleName = ({ doc }, row) => `${doc.steps === null ? "draw " : "#"}${doc.indices[row]}`;

/** Says which sample a row is, and its class. */
export function sampleHead(view, row) {
  if (row === undefined) return [];
  const { doc, sampleLink } = view;
  const href = doc.steps === null ? undefined : sampleLink?.(doc.indices[row]);
  const label = doc.labels?.[row];
  const title = `${label}, going by ${doc.labels_source}`;
  return [
    href ? h("a.index", { href }, sampleName(view, row)) : h("span.index", sampleName(view, row)),
    label && h(doc.labels_guess ? "span.label.guessed" : "span.label", { title }, visible(label)),
  ];
}

export function placeHead(view, field, place) {
  const side = field.samples?.sides?.[Math.floor(place / view.doc.indices.length)];
  return [sampleHead(view, rowAt(field, place)), side && h("span.side", side)];
}

/** The selector of an element that stands for this row. */
export const marking = (selector, view, row) =>
  row !== undefined && row === view.markedRow ? `${selector}.marked` : selector;

/** "samples 64 to 127 of 256", between arrows that call `turn` with another start. */
export function pager(noun, start, stop, total, step, turn) {
  const arrow = (sign, name, target, disabled) =>
    h("button", { ariaLabel: `${name} ${noun}`, disabled, onclick: () => turn(target) }, sign);
  const range = `${noun} ${whole(start)} to ${whole(stop - 1)} of ${whole(total)}`;
  return h(
    "span.pager",
    arrow("←", "Earlier", Math.max(0, start - step), !start),
    h("span.muted", range),
    arrow("→", "Later", stop, stop >= total),
  );
}

/**
 * Gives a function that fetches a document and hands it to `show`. Only the latest answer counts, and a fault is told
 * in `element`.
 */
export function loader(view, element, show) {
  let latest = 0;
  const fault = h("div");
  return async (query, ...more) => {
    const mine = ++latest;
    element.ariaBusy = "true";
    try {
      const doc = await view.fetch(query);
      if (mine !== latest) return;
      fault.remove();
      show(doc, ...more);
    } catch (error) {
      if (mine !== latest || error.name === "AbortError") return;
      element.prepend(fill(fault, problem(error.message)));
      reveal(fault);
    }
    element.ariaBusy = "false";
  };
}

/** Draws anew, and gives the focus back to the control of the same name. */
export function redraw(element, ...children) {
  const name = element.contains(document.activeElement) && document.activeElement.ariaLabel;
  fill(element, children);
  if (name)
    [...element.querySelectorAll("[aria-label]")].find((one) => one.ariaLabel === name)?.focus({ preventScroll: true });
}

export const reveal = (element) => element?.scrollIntoView({ block: "nearest", inline: "nearest" });
