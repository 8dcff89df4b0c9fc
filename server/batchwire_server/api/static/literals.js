// Parameters as the server's JSON and as Python. They stay text throughout: JSON.parse would take 1.0 for 1, round a
// large seed and reorder a dict, and each of those names another variant.
//
// A value is a tree: the JSON text of an atom, an array, or a Map from the JSON text of each key.

const TOKEN = /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w.+-]+|\S/gs;
const NUMBER = /^([+-]?)(0|[1-9]\d*(?:_\d+)*)?(\.\d*)?(e[+-]?\d+)?$/i;
const WORDS = new Map([
  ["true", "True"],
  ["false", "False"],
  ["null", "None"],
]);
const CLOSERS = new Map([
  ["[", "]"],
  ["(", ")"],
  ["{", "}"],
]);
const CALLS = new Map([
  ["Path", "$path"],
  ["float", "$float"],
]);
const MARKER = '{"$namespace":true}';

const quoted = JSON.stringify;
const tagged = (tag, value) => new Map([[quoted(tag), value]]);
const isText = (value) => typeof value === "string" && value.startsWith('"');

function atom(token) {
  for (const [word, inPython] of WORDS) if (token === word || token === inPython) return word;
  if (/^["']./s.test(token)) {
    const requoted = token.slice(1, -1).replace(/\\.|"/gs, (one) => ({ '"': '\\"', "\\'": "'" })[one] ?? one);
    return quoted(JSON.parse(`"${requoted}"`));
  }
  const [, sign, digits, point = "", exponent = ""] = NUMBER.exec(token) ?? [];
  if (!digits && point.length < 2) throw new SyntaxError();
  return `${sign === "-" ? sign : ""}${digits?.replaceAll("_", "") ?? 0}${point === "." ? ".0" : point}${exponent}`;
}

/** Takes JSON, and Python's literals with Path("...") and float("..."). */
function parse(text) {
  const tokens = (text.match(TOKEN) ?? []).reverse();
  const skip = (token) => tokens.at(-1) === token && tokens.pop();
  function value() {
    const token = tokens.pop() ?? "";
    if (CALLS.has(token) && tokens.at(-1) === "(") {
      const argument = value();
      if (!isText(argument)) throw new SyntaxError();
      return tagged(CALLS.get(token), argument);
    }
    if (!CLOSERS.has(token)) return atom(token);
    const items = [];
    let comma = true;
    while (!skip(CLOSERS.get(token))) {
      if (!comma) throw new SyntaxError();
      const item = value();
      if (token === "{" && !skip(":")) throw new SyntaxError();
      items.push(token === "{" ? [item, value()] : item);
      comma = skip(",");
    }
    if (token === "{") return items.every(([key]) => isText(key)) ? new Map(items) : tagged("$items", items);
    if (token === "[") return items;
    return items.length === 1 && !comma ? items[0] : tagged("$tuple", items);
  }
  const found = value();
  if (tokens.length) throw new SyntaxError();
  return found;
}

function json(value) {
  if (Array.isArray(value)) return `[${value.map(json)}]`;
  return value instanceof Map ? `{${[...value].map(([key, one]) => `${key}:${json(one)}`)}}` : value;
}

/** With control characters escaped, so that it is safe to show and to paste. */
export function python(value) {
  const code = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  if (typeof value === "string") return WORDS.get(value) ?? value.replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, code);
  if (Array.isArray(value)) return `[${value.map(python).join(", ")}]`;
  const [key, inner] = value.size === 1 ? [...value][0] : [];
  const call = [...CALLS].find(([, tag]) => quoted(tag) === key);
  if (call) return `${call[0]}(${python(inner)})`;
  if (key === '"$tuple"' && Array.isArray(inner))
    return `(${inner.map(python).join(", ")}${inner.length === 1 ? "," : ""})`;
  const arePairs = key === '"$items"' && Array.isArray(inner) && inner.every((pair) => pair.length === 2);
  return `{${[...(arePairs ? inner : value)].map(([name, one]) => `${python(name)}: ${python(one)}`).join(", ")}}`;
}

/** What someone typed for one parameter. A bare word is text, but a slip in a list must not pass for that. */
export function typed(name, text) {
  try {
    return parse(text);
  } catch {
    if (/^([([{"']|Path\()/.test(text)) throw new Error(`${name} is neither JSON nor a Python literal: ${text}`);
    return quoted(text);
  }
}

/** A Map by name. */
export function fromText(text) {
  try {
    if (JSON.parse(text || "{}").constructor !== Object) throw new SyntaxError();
    return new Map([...parse(text || "{}")].map(([name, value]) => [JSON.parse(name), value]));
  } catch {
    throw new Error(`params must be a JSON object, such as {"size": 224}, not ${text}`);
  }
}

/** `args.size` brings the marker of the namespace `args` with it, as it does from a trainer. */
export function toText(params) {
  const markers = [...params.keys()].filter((name) => name.includes(".")).map((name) => [name.split(".")[0], MARKER]);
  return json(new Map([...markers, ...params].map(([name, value]) => [quoted(name), value])));
}

export const isNamespace = (value) => json(value) === MARKER;

/** Those that the function can read: no marker of a namespace, and no attribute that was not sent. */
export const readable = (params) => [...params].filter(([, value]) => !isNamespace(value) && !value.has?.('"$unsent"'));

export function listed(text) {
  try {
    return readable(fromText(text))
      .map(([name, value]) => `${name}=${python(value)}`)
      .join(", ");
  } catch {
    return text; // Python's JSON has NaN, which a client of another make may have sent.
  }
}
