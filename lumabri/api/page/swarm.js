// Draws what `GET /swarm` says: whether the swarm is well, what fits where, and who does the work.

import { byId, make, update } from "./dom.js";
import { line, number, plural, sentence, size } from "./words.js";

const HEALTH = {
  ok: ["good", "Healthy"],
  degraded: ["warning", "Degraded"],
  offline: ["warning", "Offline"],
  down: ["bad", "Down"],
};
const PEER_TONES = { ready: "good", late: "warning", stalled: "warning", down: "bad", banned: "bad", refused: "bad" };
const BAR_CELLS = 50;

/** After an error the last state is stale, so none of it is shown. */
export function drawSwarm(state, error) {
  const [tone, health, summary] = headline(state, error);
  byId("show-swarm").className = `quiet ${tone}`;
  byId("show-swarm").ariaLabel = `Swarm: ${health}`;
  update(
    byId("swarm-state"),
    make("p", { id: "health", class: tone }, make("i", { class: "dot" }), health),
    make("p", { id: "summary" }, summary),
    !error && state?.swarm ? details(state) : [],
  );
}

function headline(state, error) {
  if (error?.code === "invalid_api_key") return ["neutral", "Locked", "Enter the API key to see it."];
  if (error) return ["bad", "Unknown", "The server does not say how the swarm is."];
  if (!state) return ["neutral", "Connecting", ""];
  if (state.swarm) return [...HEALTH[state.swarm.health], state.swarm.summary];
  if (!state.open.includes(state.model.id)) return ["neutral", "Not open", "The model opens with the next message."];
  return ["good", "No swarm", "The model runs on this machine alone."];
}

function details({ swarm, counts }) {
  const section = (title, ...children) => make("section", {}, make("h3", {}, title), ...children);
  const privacy = make("small", {}, "Peers that compute for you can read the conversation.");
  return [
    make("div", { id: "problems" }, swarm.problems.map((text) => make("p", { class: "notice" }, text))),
    section("Where the experts are", ...fit(swarm.fit)),
    section("By layer", make("div", { id: "map" }, swarm.layers.map(layerCell)), route(swarm)),
    section("Peers", make("ul", { id: "peers" }, swarm.trackers.map(tracker), swarm.peers.map(peer)), privacy),
    section("Since the model was opened", facts(totals(counts))),
  ];
}

function fit({ expert_bytes, ram_bytes, disk_bytes, missing_bytes }) {
  // Rounding never hides a shortfall.
  const cells = (bytes) => Math.ceil((BAR_CELLS * bytes) / expert_bytes);
  const kind = (left) => (left <= cells(missing_bytes) ? "gap" : left <= cells(missing_bytes + disk_bytes) ? "disk" : "ram");
  const bar = Array.from({ length: BAR_CELLS }, (_, index) => make("i", { class: kind(BAR_CELLS - index) }));
  const key = (kind, label) => [make("i", { class: `dot ${kind}` }), label];
  return [
    make("div", { id: "fit" }, bar),
    facts([
      [key("ram", "In RAM"), size(ram_bytes)],
      [key("disk", "Read from disk"), size(disk_bytes)],
      [key("gap", "On no peer"), size(missing_bytes)],
    ]),
  ];
}

function layerCell({ layer, experts, covered, in_ram, replicas }) {
  const kind = covered < experts ? "gap" : in_ram < experts ? "disk" : "ram";
  const title = `Layer ${layer}: ${covered} of ${experts} experts on peers, ${in_ram} in RAM, the scarcest on ${plural(replicas, "peer")}`;
  return make("div", { class: kind, title, role: "img", "aria-label": title }, String(layer));
}

const peerName = ({ name, number }) => name ?? `Peer ${number}`;

function route({ route, peers }) {
  if (!route.some(({ peer }) => peer)) return null;
  const place = (number) => peers.find((peer) => peer.number === number)?.name ?? `peer ${number}`;
  const legs = route.map(({ first, last, peer }) => `${first}–${last} ${peer ? `on ${place(peer)}` : "here"}`);
  return make("p", {}, `Layers ${legs.join(", ")}`);
}

function tracker({ status, silent_s }) {
  const silence = silent_s !== null && `Silent for ${Math.round(silent_s)} s`;
  return machine("Tracker", status, status === "up" ? "good" : "bad", [silence]);
}

function peer(peer) {
  const { status, roles, path, standing, ram_bytes, disk_bytes, call_ms, calls, idle } = peer;
  const timing = call_ms !== null && `${call_ms.toFixed(1)} ms a call`;
  return machine(peerName(peer), status, PEER_TONES[status] ?? "neutral", [
    line(peer.name && `peer ${peer.number}`, roles.join(" and "), standing, path === "relay" && "relayed"),
    line(`${size(ram_bytes)} in RAM`, `${size(disk_bytes)} on disk`),
    roles.includes("compute") && line(timing, `${number(calls)} answered`),
    idle && sentence(`idle: ${idle}`),
  ]);
}

function machine(name, status, tone, lines) {
  const head = make("div", {}, make("b", {}, name), make("span", { class: `badge ${tone}` }, status));
  return make("li", {}, head, lines.filter(Boolean).map((text) => make("small", {}, text)));
}

function totals(counts) {
  return [
    ["Round trips", number(counts.round_trips)],
    ["Weights fetched", size(counts.bytes_fetched)],
    ["Rows checked", number(counts.rows_checked)],
    ["Rows taken on trust", number(counts.rows_unchecked)],
    ["Wrong results replaced", number(counts.lies)],
    ["Failovers", number(counts.failovers)],
    ["Hedges", number(counts.hedges)],
  ];
}

function facts(pairs) {
  return make("dl", {}, pairs.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, value)]));
}
