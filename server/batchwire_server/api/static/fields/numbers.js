// Values in full: a float has the shortest digits that give it back in its own dtype. `peek` does the same.

import { visible } from "../dom.js";

/** Rounds as a float with so many bits after the point, and this lowest exponent, does: ties go to the even one. */
const narrow = (bits, lowest) => (number) => {
  const unit = 2 ** (Math.max(Math.floor(Math.log2(Math.abs(number))), lowest) - bits);
  const units = number / unit;
  return (Math.abs(units % 1) === 0.5 ? 2 * Math.round(units / 2) : Math.round(units)) * unit;
};

const ROUNDING = { float32: Math.fround, complex64: Math.fround, float16: narrow(10, -14), bfloat16: narrow(7, -126) };

export function exact(value, dtype) {
  if (Array.isArray(value)) {
    const [real, imaginary] = value.map((part) => exact(part, dtype));
    return `${real}${imaginary.startsWith("-") ? "" : "+"}${imaginary}j`;
  }
  if (typeof value !== "number") return visible(value);
  if (Object.is(value, -0)) return "-0";
  const round = ROUNDING[dtype];
  // A whole number keeps all its digits, since zeros in their place would read as exact.
  if (!round || Number.isSafeInteger(value)) return String(value);
  for (let digits = 1; digits <= 9; digits++) {
    const short = Number(value.toPrecision(digits));
    if (round(short) === value)
      return Math.abs(short) > Number.MAX_SAFE_INTEGER ? short.toExponential() : String(short);
  }
  return String(value);
}

/** A field's first values on one line, which ends in … unless that is all of them. */
export function firstValues({ values, shape, dtype, truncated }, most = 200) {
  const depth = Array.isArray(values) ? shape.length : 0; // A sparse tensor has a shape, and is only described.
  const rows = depth > 1 ? values.flat(depth - 2) : [depth ? values : [values]];
  const between = dtype === "str" ? " · " : " ";
  let line = "";
  for (const [number, row] of rows.entries()) {
    for (const [place, value] of row.entries()) {
      if (line.length > most) return `${line} …`;
      const text = exact(value, dtype);
      line += (place ? between : number ? " | " : "") + text.slice(0, most);
      if (text.length > most) return `${line} …`;
    }
  }
  return truncated ? `${line} …` : line;
}
