// The server's own state: its workers and its code.

import { $, bytes, fact, h, plural, problem, refresh, visible, whole } from "./dom.js";

export function showServer(server) {
  const healthy = server.workers > 0 && server.workers >= server.workers_wanted;
  refresh(
    $("server"),
    h(`span.dot.${healthy ? "good" : "warn"}`),
    fact(`${server.workers_busy} of ${server.workers}`, `${plural(server.workers, "worker")} busy`),
    fact(whole(server.queued_jobs), "queued"),
    fact(bytes(server.buffered_bytes), "buffered"),
    server.cache_bytes > 0 && fact(bytes(server.cache_bytes), "kept to share"),
    server.worker_restarts > 0 &&
      h("span.warn", fact(whole(server.worker_restarts), plural(server.worker_restarts, "restart"))),
  );
}

/** Where the code on disk is not the code that is served. */
export function showCode({ changed_files: files, reloads, reload_error: error }) {
  const stays = reloads
    ? ": reloading."
    : ", and the server still runs the earlier code. Restart it, or start it with --reload.";
  const reason = error ? " and cannot be served, so the earlier code goes on." : stays;
  refresh(
    $("code"),
    h(error ? "p.bad" : "p.warn", `${visible(files.join(", "))} changed on disk${reason}`),
    error && problem(error),
  );
  $("code").hidden = !files.length;
}
