// A live picture of the cluster, from /status.

import { element, update } from "./element.js";
import { request } from "./server.js";

const INTERVAL_MS = 1000;
const COLORS = 6;
const speeds = Array(60).fill(0);
const part = (id) => document.getElementById(id);

const count = (number) => Math.round(number).toLocaleString("en");
const time = (seconds) => new Date(seconds * 1000).toLocaleTimeString();
const bytes = (size) => (size < 2 ** 30 ? `${count(size / 2 ** 20)} MiB` : `${(size / 2 ** 30).toFixed(1)} GiB`);
const range = ({ start, end }) => (end - start > 1 ? `${start}–${end - 1}` : `${start}`);

/** An element that takes `size` parts of its row or column. */
function grown(made, size) {
  made.style.flexGrow = size;
  return made;
}

function figures({ speed, load, context }) {
  const figure = (value, label) => element("div", element("b", value), label);
  return [
    figure(speed.decode_tok_s.toFixed(1), "generated tokens/s"),
    figure(count(speed.prefill_tok_s), "prompt tokens/s"),
    figure(`${load.running} + ${load.queued}`, "running + queued"),
    figure(`${count((100 * load.pages_used) / (load.pages || 1))}%`, `of the KV pool; context ${count(context)}`),
  ];
}

/** A column for each range of layers, cut among the workers that share it. */
function layers({ stages }) {
  const columns = new Map();
  stages.forEach((stage, index) => {
    const { start, end } = stage.layers;
    if (!columns.has(start)) columns.set(start, grown(element("div"), end - start));
    columns.get(start).append(grown(element(`span.color${index % COLORS}`, range(stage.layers)), 100 * stage.share));
  });
  return [...columns.values()];
}

/** A worker in the server's own process has none. */
function link(links, worker) {
  const found = links.find((link) => link.worker === worker);
  if (!found) return "";
  const latency = found.latency < 1e-3 ? `${count(found.latency * 1e6)} µs` : `${(found.latency * 1e3).toFixed(1)} ms`;
  return `link ${latency}, ${((found.bandwidth * 8) / 1e9).toPrecision(2)} Gbit/s`;
}

function worker(stage, index, links) {
  const { held_weight_bytes: weights, kv_bytes: kv, planned_bytes: all, offered_bytes: room } = stage;
  const segments = [weights, kv, all - weights - kv].map((size) => grown(element("span"), size));
  const free = grown(element("i"), Math.max(room - all, 0));
  const memory = `${bytes(all)} of ${bytes(room)}: weights ${bytes(weights)}, KV ${bytes(kv)}`;
  const share = stage.ranks > 1 ? `, ${count(100 * stage.share)}% of each` : "";
  const loaded = stage.loaded_bytes / stage.weight_bytes;
  return element(
    `div.card.color${index % COLORS}`,
    element("div.title", element("b", stage.worker), `layers ${range(stage.layers)}${share}`),
    element("p", stage.device),
    element("p", link(links, stage.worker)),
    element("div.memory", segments, free),
    element("p", loaded < 1 ? `loading: ${count(100 * loaded)}%` : memory),
  );
}

function workers({ stages, spare, quarantined, links }) {
  const idle = (name, state, note) => element("div.card", element("div.title", element("b", name), state), note);
  return [
    ...stages.map((stage, index) => worker(stage, index, links)),
    ...spare.map((name) => idle(name, "spare", element("p", link(links, name)))),
    ...quarantined.map(({ worker, cause, until }) =>
      idle(worker, `quarantined until ${time(until)}`, element("p.problem", cause)),
    ),
  ];
}

function incidents({ incidents, verify }) {
  const card = ({ time: when, kind, worker, layer, cause, repair }) => {
    const place = [worker, layer !== null && `layer ${layer}`, time(when)].filter(Boolean).join(" · ");
    return element("div.card.incident", element("div.title", element("b", kind), place), element("p", `${cause}; ${repair}`));
  };
  return incidents.length ? incidents.map(card).reverse() : [element("p", `None. Verification is ${verify}.`)];
}

function showState(state, detail) {
  part("state").textContent = part("state").className = state;
  part("detail").textContent = detail;
}

function draw(status) {
  part("model").textContent = status.model;
  showState(status.state, status.detail);
  for (const [id, make] of Object.entries({ figures, layers, workers, incidents })) update(part(id), make(status));
  speeds.push(status.speed.decode_tok_s);
  speeds.shift();
  const top = 1.1 * Math.max(...speeds, 1);
  const points = speeds.map((speed, index) => `${index},${0.97 - speed / top}`);
  part("history").querySelector("polyline").setAttribute("points", points.join(" "));
}

async function poll() {
  try {
    if (!document.hidden && !part("login").open) draw(await (await request("status")).json());
  } catch (error) {
    showState("unreachable", error.message);
  }
  setTimeout(poll, INTERVAL_MS);
}

poll();
