// The HTTP API, from the server's OpenAPI document. Unlike /docs, this works with a token and with no internet.

import { get } from "./api.js";
import { curl, word } from "./curl.js";
import { $, fill, h, problem } from "./dom.js";

const ANY = { integer: 0, number: 0, boolean: true };

/** The examples name `dataset`, where the server has one. */
export async function showRoutes(dataset, signal) {
  try {
    const spec = await get("openapi.json", {}, signal);
    const operations = Object.entries(spec.paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => route(spec, method, path, operation, dataset)),
    );
    fill($("routes"), h("p", h("a", { href: "#" }, "← Back to the data")), operations);
  } catch (error) {
    if (!signal.aborted)
      fill(
        $("routes"),
        problem(error.message),
        h("p", h("button", { onclick: () => showRoutes(dataset, signal) }, "Try again")),
      );
  }
}

const prose = (text = "") => text.split("`").map((part, place) => (place % 2 ? h("code", part) : part));
const named = (reference) => reference.split("/").at(-1);

function kind(schema) {
  if (schema.anyOf)
    return schema.anyOf
      .map(kind)
      .filter((name) => name !== "null")
      .join(" | ");
  if (schema.items) return `${kind(schema.items)}[]`;
  return schema.$ref ? named(schema.$ref) : (schema.type ?? "any");
}

function members(spec, content, where) {
  const schema = content?.["application/json"]?.schema;
  const reference = schema?.$ref ?? schema?.items?.$ref;
  const { properties = {}, required = [] } = reference ? spec.components.schemas[named(reference)] : {};
  return Object.entries(properties).map(([name, one]) => ({
    name,
    in: where,
    schema: one,
    required: required.includes(name),
  }));
}

/** With a value for all that is required. One in capitals is for the reader to fill in. */
function command(method, path, all, dataset) {
  const example = ({ name, schema }) =>
    (["name", "dataset"].includes(name) && dataset) || (ANY[schema.type] ?? name.toUpperCase());
  const given = (where) =>
    Object.fromEntries(all.filter((one) => one.required && one.in === where).map((one) => [one.name, example(one)]));
  const url = new URL(
    path.slice(1).replace(/{(\w+)}/g, (_, name) => encodeURIComponent(given("path")[name])),
    location.href,
  );
  url.search = new URLSearchParams(given("query"));
  return curl(
    method !== "get" && `-X ${method.toUpperCase()}`,
    all.some((one) => one.in === "body") &&
      `-H 'Content-Type: application/json' -d ${word(JSON.stringify(given("body")))}`,
    word(url.href),
  );
}

function route(spec, method, path, { summary, description, parameters = [], requestBody, responses }, dataset) {
  const all = [
    ...parameters,
    ...members(spec, requestBody?.content, "body"),
    ...members(spec, responses[200]?.content, "answer"),
  ];
  const rows = all.map(({ name, in: where, schema }) =>
    h(
      "tr",
      h("td.muted", where),
      h("td", h("code", name)),
      h("td.muted", kind(schema), schema.default !== undefined && ` = ${JSON.stringify(schema.default).slice(0, 24)}`),
      h("td.prose", prose(schema.description)),
    ),
  );
  return h(
    "section.card",
    h("div.line", h("span.pill", method.toUpperCase()), h("h3", path)),
    h("p", prose(description ?? summary)),
    h("pre.command", command(method, path, all, dataset)),
    h("div.scroll", h("table", h("tbody", rows))),
  );
}
