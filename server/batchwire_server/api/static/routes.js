// The HTTP API, from the server's OpenAPI document. Unlike /docs, this works with a token and with no internet.

import { get } from "./api.js";
import { $, fill, h, problem } from "./dom.js";

export async function showRoutes() {
  try {
    const spec = await get("openapi.json");
    const operations = Object.entries(spec.paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => route(spec, method, path, operation)),
    );
    fill($("routes"), h("p", h("a", { href: "#" }, "← Back to the data")), operations);
  } catch (error) {
    fill($("routes"), problem(error.message));
  }
}

const prose = (text = "") => text.split("`").map((part, place) => (place % 2 ? h("code", part) : part));
const named = (reference) => reference.split("/").at(-1);

function kind(schema) {
  if (schema.anyOf) return schema.anyOf.map(kind).filter((name) => name !== "null").join(" | ");
  if (schema.items) return `${kind(schema.items)}[]`;
  return schema.$ref ? named(schema.$ref) : (schema.type ?? "any");
}

function members(spec, content, where) {
  const schema = content?.["application/json"]?.schema;
  const reference = schema?.$ref ?? schema?.items?.$ref;
  const properties = reference ? spec.components.schemas[named(reference)].properties : {};
  return Object.entries(properties).map(([name, one]) => ({ name, in: where, schema: one }));
}

function route(spec, method, path, { summary, description, parameters = [], requestBody, responses }) {
  const all = [...parameters, ...members(spec, requestBody?.content, "body"), ...members(spec, responses[200]?.content, "answer")];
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
    h("div.scroll", h("table", h("tbody", rows))),
  );
}
