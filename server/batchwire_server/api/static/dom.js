// Building elements and wording numbers. Strings only ever become text nodes, so data cannot become markup.

export const $ = (id) => document.getElementById(id);

const nodes = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** h("td.number", { title }, ...children). The properties may be left out, and so is any false or null child. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.style, style);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const node of nodes(children)) element.append(node);
  return element;
}

/** Like fill, but leaves alone what has not changed, so that a refresh loses no click, focus or selection. */
export function refresh(element, ...children) {
  const fresh = [...h("div", children).childNodes];
  if (fresh.length !== element.childNodes.length) return fill(element, fresh);
  [...element.childNodes].forEach((old, place) => {
    const node = fresh[place];
    if (old.isEqualNode(node)) return;
    if (old.cloneNode().isEqualNode(node.cloneNode())) refresh(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
}

export const bar = (share, kind = "plain") => h(`span.bar.${kind}`, h("span", { style: { width: `${100 * share}%` } }));
export const fact = (value, name) => h("span", h("b", value), ` ${name}`);
export const problem = (message) => h("pre.problem", visible(message, "\n"));

/** Control characters as their pictures or codes, since they would be invisible or turn the text round. */
export function visible(text, keep = "") {
  return String(text).replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, (character) => {
    const code = character.charCodeAt(0);
    if (keep.includes(character)) return character;
    if (character === "\n") return "↵";
    return code < 32 ? String.fromCharCode(0x2400 + code) : `<U+${code.toString(16).toUpperCase().padStart(4, "0")}>`;
  });
}

export const whole = (number) => number.toLocaleString("en", { maximumFractionDigits: 0 });
export const rate = (number) => (number >= 100 || !number ? whole(number) : number.toFixed(1));
export const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
export const plural = (number, noun) => (number === 1 ? noun : noun + (/(ch|s)$/.test(noun) ? "es" : "s"));
export const counted = (number, noun) => `${whole(number)} ${plural(number, noun)}`;
export const shape = (extents) => extents.join(" × ");

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${power ? rate(size / 1000 ** power) : whole(size)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
