// curl lines. They name the token by its variable, and never hold it.

import { hasToken } from "./api.js";

/** As one word of a shell. */
export const word = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** False words are left out. `first` goes before the token's header. */
export const curl = (first, ...words) =>
  ["curl", first, hasToken() && '-H "Authorization: Bearer $BATCHWIRE_TOKEN"', ...words].filter(Boolean).join(" ");
