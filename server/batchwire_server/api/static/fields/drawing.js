// A picture, with the masks and the boxes that lie on it.

import { h, svg, visible } from "../dom.js";

export const FORMATS = {
  XYXY: ([left, top, right, bottom]) => [left, top, right, bottom],
  XYWH: ([left, top, width, height]) => [left, top, left + width, top + height],
  CXCYWH: ([x, y, width, height]) => [x - width / 2, y - height / 2, x + width / 2, y + height / 2],
};

/** Four corners in pixels. A rotated box comes as its corners already. */
function corners(box, format, [across, down]) {
  if (box.length === 8) return [0, 2, 4, 6].map((at) => box.slice(at, at + 2));
  const [left, top, right, bottom] = FORMATS[format](box).map((value, at) => value * (at % 2 ? down : across));
  return [
    [left, top],
    [right, top],
    [right, bottom],
    [left, bottom],
  ];
}

/** `masks` are addresses. Each of `sets` has a `format`, `relative`, its `boxes`, and perhaps their `labels`. */
export function tile({ src, alt, size: [height, width] }, masks = [], sets = [], withNames = false) {
  const shapes = sets.flatMap(({ boxes, labels, format, relative }) =>
    boxes.flatMap((box, number) => {
      if (!box) return [];
      const points = corners(box, format, relative ? [width, height] : [1, 1]);
      const label = visible(labels?.[number] ?? "");
      const outline = svg(
        "polygon",
        { points: points.join(" ") },
        svg("title", {}, `box ${number}${label && `: ${label}`}`),
      );
      const [[x, y], size] = [points[0], Math.max(width, height) / 28];
      return withNames && label
        ? [outline, svg("text", { x: x + size / 4, y: y + size, "font-size": size }, label)]
        : [outline];
    }),
  );
  const layers = [
    masks.map((mask) => h("img.mask", { src: mask, alt: "" })),
    shapes.length > 0 && svg("svg", { viewBox: `0 0 ${width} ${height}` }, ...shapes),
  ];
  return h("span.tile", h("img", { src, alt }), layers);
}
