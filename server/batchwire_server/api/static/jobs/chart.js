// A job's recent throughput and waiting, as a small chart. Both start from zero, and waiting ends at all of the time.

import { h, percent, rate, svg, whole } from "../dom.js";

const [WIDTH, HEIGHT] = [160, 30];

export function chart({ history, reported }) {
  if (history.length < 2) return null;
  const [start, end] = [history[0][0], history.at(-1)[0]];
  const peak = Math.max(...history.map(([, samples]) => samples));
  const x = (time) => (WIDTH * (time - start)) / (end - start || 1);
  const y = (share) => HEIGHT - 1 - (HEIGHT - 2) * share;
  const line = history.map(([time, samples]) => `${x(time)},${y(samples / (peak || 1))}`).join(" ");
  const area = history.map(([time, , share]) => `${x(time)},${y(share)}`).join(" ");
  const waited = Math.max(...history.map(([, , share]) => share));
  const throughput = `up to ${rate(peak)} samples/s${reported ? "" : " sent"}`;
  const waiting = `waiting, up to ${percent(waited)}`;
  return h(
    "figure.job-chart",
    h("figcaption", h("span.throughput", throughput), reported && h("span.warn", waiting)),
    svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, width: WIDTH, height: HEIGHT, role: "img", "aria-label": throughput },
      ...(reported ? [svg("polygon", { points: `0,${HEIGHT} ${area} ${WIDTH},${HEIGHT}` })] : []),
      svg("polyline", { points: line }),
    ),
    h("span.muted", `${whole(end - start)} s`),
  );
}
