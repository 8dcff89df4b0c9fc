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

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const node of nodes(children)) element.append(node);
  return element;
}

/** Names an element among its siblings, so that `refresh` finds it again wherever it has moved. */
export const keyed = (key, element) => ((element.dataset.key = key), element);

/**
 * Like fill, but changes what is there, so that a refresh loses no click, focus, selection, typed text or open item.
 * Children are matched by their keys, and those that have none by tag and order.
 */
export function refresh(element, ...children) {
  const known = new Map(named(element.childNodes));
  const wanted = named(h("div", children).childNodes).map(([name, node]) =>
    known.has(name) ? patch(known.get(name), node) : node,
  );
  const kept = new Set(wanted);
  for (const node of known.values()) if (!kept.has(node)) node.remove();
  // Moving a node takes its focus and selection, so the one that is in use stays and the others go round it.
  const holding = (inner) => wanted.find((node) => node.parentNode === element && node.contains(inner));
  const fixed = holding(document.activeElement) ?? holding(getSelection().anchorNode);
  let next = element.firstChild;
  for (const node of wanted) {
    if (node === next || node === fixed) next = node.nextSibling;
    else element.insertBefore(node, next);
  }
  return element;
}

function named(siblings) {
  const counts = new Map();
  return [...siblings].map((node) => {
    const name = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    return [`${name} ${counts.get(name)}`, node];
  });
}

const HANDLERS = ["onclick", "onsubmit", "ontoggle", "oninput", "onchange"];

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else if (name === "style")
      old.style.cssText = fresh.style.cssText; // The security policy refuses the attribute.
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) if (old[name] !== fresh[name]) old[name] = fresh[name];
  return refresh(old, [...fresh.childNodes]);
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
