// Text only ever enters the page as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${+(bytes / 1024 ** power).toPrecision(3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function bar(kind, from, to, whole) {
  const node = element("i", kind);
  node.hidden = to <= from;
  node.style.left = `${(100 * from) / whole}%`;
  node.style.width = `${(100 * (to - from)) / whole}%`;
  return node;
}

function table(heads, rows, ifEmpty) {
  if (!rows.length) return element("p", "empty", ifEmpty);
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell ?? "")));
  return element("table", "", row("th", heads), ...rows.map((cells) => row("td", cells)));
}

const tierMeter = (name, { used, budget }) => [
  element("small", "", `${name}: ${size(used)} of ${size(budget)}`),
  element("p", "meter", bar("cached", 0, Math.min(used, budget), budget)),
];

function workerCard({ id, blocks, tiers, requests, draining }) {
  const held = blocks.in_use + blocks.cached;
  const state = draining ? "draining" : `${requests} running`;
  return element(
    "div", "worker",
    element("div", "", element("b", "", id), element("small", "", state)),
    element("small", "", `pool: ${blocks.in_use} in use, ${blocks.cached} cached, of ${blocks.total} blocks`),
    element("p", "meter", bar("used", 0, blocks.in_use, blocks.total), bar("cached", blocks.in_use, held, blocks.total)),
    ...Object.entries(tiers).flatMap(([name, use]) =>
      use.owner ? element("small", "", `${name}: in ${use.owner}`) : tierMeter(name, use)),
  );
}

// Each worker of a host reports all of that host's cache, which is shown once.
function showHosts(workers) {
  const hosts = new Map();
  for (const [name, use] of workers.flatMap(({ tiers }) => Object.entries(tiers))) {
    if (use.owner) hosts.set(use.owner, (hosts.get(use.owner) ?? new Map()).set(name, use));
  }
  byId("hosts").parentNode.hidden = !hosts.size;
  byId("hosts").replaceChildren(...[...hosts].map(([owner, tiers]) =>
    element("div", "worker", element("b", "", owner), ...[...tiers].flatMap(([name, use]) => tierMeter(name, use)))));
}

const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;
const sum = (parts) => Object.values(parts).reduce((total, each) => total + each, 0);
const beyondPool = (byTier) => sum({ ...byTier, pool: 0 });

function duration(seconds) {
  const [unit, length] = [["h", 3600], ["min", 60], ["s", 1]].find(([, each]) => seconds >= each) ?? ["ms", 1e-3];
  return `${(seconds / length).toFixed(1)} ${unit}`;
}

function showWorth(cache) {
  const { prompt_tokens: tokens, cached_tokens: cached, saved_seconds: saved, tenants } = cache;
  const fill = (id, heads, rows) => byId(id).replaceChildren(table(heads, tokens ? rows : [], "No requests yet."));
  const tiers = Object.keys(cached).filter((tier) => tier !== "pool").sort();
  fill("hits", ["found in", "hit rate", "prefill saved"], [
    ["the engine's own pool", percent(cached.pool ?? 0, tokens), duration(saved.pool ?? 0)],
    ...tiers.map((tier) => [tier, percent(cached[tier], tokens), duration(saved[tier])]),
    ["all beyond the pool", percent(beyondPool(cached), tokens), duration(beyondPool(saved))].map((text) => element("b", "", text)),
  ]);
  const causes = Object.entries(cache.missed_tokens).sort(([, one], [, other]) => other - one);
  fill("misses", ["cause", "tokens", "of all prompts"], causes.map(([cause, count]) => [cause, count.toLocaleString(), percent(count, tokens)]));
  fill("forecast", ["memory", "hit rate"], [
    ["as it is", percent(sum(cached), tokens)],
    ...Object.entries(cache.forecast_tokens).map(([memory, count]) => [memory, percent(count, tokens)]),
  ]);
  byId("tenants").parentNode.hidden = !tenants.length;
  fill("tenants", ["tenant", "tokens", "pool", ...tiers, "saved by the pool", "saved beyond it", "evicted"], tenants.map((each) => [
    each.tenant,
    each.prompt_tokens.toLocaleString(),
    ...["pool", ...tiers].map((tier) => percent(each.cached_tokens[tier] ?? 0, each.prompt_tokens)),
    duration(each.saved_seconds.pool ?? 0),
    duration(beyondPool(each.saved_seconds)),
    percent(each.missed_tokens.evicted ?? 0, each.prompt_tokens),
  ]));
}

// How far a request's timeline goes: to its first token, or to its load if that time is unknown.
const timelineEnd = (request) => request.ttft_ms ?? request.timeline_ms.loaded ?? 0;

function timeline(request, whole) {
  const steps = request.timeline_ms;
  const end = timelineEnd(request);
  if (!("loaded" in steps)) return element("div", "timeline", bar("decode", 0, end, whole));
  const { offered, started = offered, loaded, prefilled = started, first_read: firstRead = loaded } = steps;
  return element(
    "div", "timeline",
    bar("queue", 0, started, whole),
    bar("prefill", started, prefilled, whole),
    bar("transfer", firstRead, loaded, whole),
    bar("decode", loaded, end, whole),
  );
}

function heldOf({ tokens, held_tokens: held }) {
  if (held === undefined || held === null) return "";
  return held < tokens ? element("b", "lacking", `only ${held}`) : "all";
}

function show({ models, workers, links, pins, requests, cache }) {
  byId("model").textContent = models.join(", ");
  for (const pool of ["prefill", "decode"]) {
    const members = workers.filter(({ role }) => (role === "prefill") === (pool === "prefill"));
    byId(pool).replaceChildren(...(members.length ? members.map(workerCard) : [element("p", "empty", "No workers.")]));
  }
  showHosts(workers);
  showWorth(cache);
  const linkRows = links.map((link) => [
    `${link.prefill} → ${link.decode}`,
    `${link.transport}:${link.lane}`,
    size(link.bytes),
    `${(link.bytes / (link.seconds || 1) / 1e9).toFixed(2)} GB/s`,
  ]);
  byId("links").replaceChildren(table(["link", "lane", "moved", "speed"], linkRows, "No KV has moved yet."));
  const longest = Math.max(...requests.map(timelineEnd));
  const requestRows = requests.reverse().map((request) => [
    request.id.slice(-8),
    request.tenant,
    [request.prefill, request.decode].filter(Boolean).join(" → "),
    request.prompt_tokens,
    Object.entries(request.hits).map(([tier, count]) => `${count} ${tier}`).join(", "),
    request.miss,
    `${request.ttft_ms?.toFixed(0) ?? "?"} ms${request.fallbacks.length ? " (fell back)" : ""}`,
    timeline(request, longest),
  ]);
  const heads = ["request", "tenant", "workers", "tokens", "cached", "miss", "TTFT", ""];
  byId("requests").replaceChildren(table(heads, requestRows, "No requests yet."));
  const pinRows = pins.map((pin) => [
    pin.name, pin.tenant, pin.worker ?? "(shared)", pin.tier, pin.tokens, heldOf(pin),
    pin.expires ? new Date(pin.expires * 1000).toLocaleString() : "never",
  ]);
  byId("pins").replaceChildren(table(["name", "tenant", "worker", "tier", "tokens", "held", "expires"], pinRows, "Nothing is pinned."));
}

async function refresh() {
  const key = sessionStorage.getItem("key");
  try {
    const response = await fetch("overview", { headers: key ? { Authorization: `Bearer ${key}` } : {} });
    const content = await response.json();
    const isLockedOut = [401, 403].includes(response.status);
    byId("login").hidden = !isLockedOut;
    byId("cluster").hidden = !response.ok;
    byId("problem").textContent = response.ok || (isLockedOut && !key) ? "" : content.error.message;
    if (response.ok) show(content);
  } catch {
    byId("problem").textContent = "The router does not answer.";
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.replace(/[^ -~]/g, "").trim());
  refresh();
});

(async function keepRefreshing() {
  await refresh();
  setTimeout(keepRefreshing, 1000);
})();
