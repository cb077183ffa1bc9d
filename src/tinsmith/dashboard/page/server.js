// The view of a server: how busy it is, the caller's models and checkpoints, and the box that asks them.

import { get, poll, request } from "./api.js";
import { Ask } from "./ask.js";
import { Chart } from "./chart.js";
import { card, fill, h, refill, table } from "./dom.js";
import { ago, bytes, count, number, percent } from "./format.js";
import { link } from "./url_state.js";

const PAGE = 20;
const SHORTEST_SECONDS = 120; // of the chart, which leaves out the time before any work

export function showServer(main, { signal }) {
  const [tiles, models, checkpoints] = [h("dl.tiles"), h("div"), h("div.stack")];
  const minutes = (seconds) => (seconds ? `${number(-seconds / 60)} min ago` : "now");
  const chart = new Chart(signal, { title: "Tokens a second", hint: "of finished requests, for all users", height: 130, xLabel: minutes, xTick: minutes, xSteps: [60, 180, 300] });
  const ask = new Ask(signal);
  let offset = 0;

  async function listCheckpoints() {
    const page = await (await request(`api/v1/checkpoints?limit=${PAGE}&offset=${offset}`, signal)).json();
    if (offset && !page.checkpoints.length) return turnPage(-PAGE);
    const aged = page.checkpoints.map((each) => ({ ...each, time: ago((Date.now() - Date.parse(each.time)) / 1000) }));
    refill(checkpoints, [aged, page.cursor], ([found, cursor]) => drawCheckpoints(found, cursor, ask, turnPage));
    return page.checkpoints;
  }

  function turnPage(by) {
    offset += by;
    return listCheckpoints();
  }

  fill(main, h("div.stack.narrow", {}, tiles, chart.element, card("Your models", models), card("Your checkpoints", checkpoints), ask.element));
  poll(signal, async () => {
    const [server, runs, saved] = await Promise.all([get("server", signal), get("runs", signal), listCheckpoints()]);
    const { rates } = server;
    refill(tiles, describe(server), (all) => all.map(([name, value, note]) => h("div.card", {}, h("dt", {}, name), h("dd.figure", {}, value), h("dd.muted", {}, note))));
    const x = rates.trained.map((rate, index, all) => (index + 1 - all.length) * server.period);
    const begun = x.find((_, index) => rates.trained[index + 1] || rates.sampled[index + 1]) ?? 0;
    const range = [Math.min(begun, -SHORTEST_SECONDS), 0];
    chart.set(Object.entries(rates).map(([label, y], index) => ({ x, y, label, colour: `--run-${index}`, kind: "line" })), { range });
    refill(models, runs.map((run) => ({ ...run, age: ago(run.age) })), drawModels);
    ask.offer(server.models, server.named, saved);
  });
}

function describe({ sessions, queued, own_queued: own, rates, saved, memory }) {
  const [trained, sampled] = [rates.trained.at(-1), rates.sampled.at(-1)];
  return [
    ["Tenants", number(sessions.active), `active sessions, and ${number(sessions.parked)} parked`],
    ["Queue", number(queued.training + queued.sampling), `${number(queued.training)} training, ${count(queued.sampling, "sample")}; ${number(own)} yours`],
    ["Tokens a second", number(trained + sampled), `${number(trained)} trained, ${number(sampled)} sampled`],
    ["Saved by prefix sharing", percent(saved.passes), `in training; ${percent(saved.prompts)} in prompts`],
    ["Memory", bytes(memory.used), `in this process; ${bytes(memory.free)} free`],
  ];
}

function drawModels(runs) {
  if (!runs.length) return h("p.muted", {}, "None yet. Each training client that you create shows here.");
  const rows = runs.map((run) => [
    h("a", { href: link("runs", { show: run.id }), title: run.id, "data-key": run.id }, run.name),
    run.model,
    run.weights,
    run.live ? h("span.live", {}, "live") : run.state,
    number(run.step),
    run.age,
  ]);
  return table(["Model", "Base model", "Weights", "State", "Steps", "Last request"], rows);
}

function drawCheckpoints(found, { offset, total_count: total }, ask, turnPage) {
  if (!total) return h("p.muted", {}, "None yet. save_state and save_weights_for_sampler make them.");
  const rows = found.map((each) => {
    const path = h("code.path", {}, each.tinker_path);
    const button = (name, onclick) => h("button", { "aria-label": `${name} ${each.tinker_path}`, "data-key": name + each.tinker_path, onclick }, name);
    const actions = [button("Copy", ({ target }) => copy(path, target)), each.checkpoint_type !== "external" && button("Ask", () => ask.choose(each))];
    return [path, each.checkpoint_type + (each.public ? ", public" : ""), bytes(each.size_bytes), each.time, h("span.row", {}, actions)];
  });
  const pager = (name, by, disabled) => h("button", { disabled, "data-key": name, onclick: () => turnPage(by) }, name);
  const pages = [pager("Newer", -PAGE, !offset), pager("Older", PAGE, offset + PAGE >= total), `${offset + 1} to ${offset + found.length} of ${number(total)}`];
  return [table(["Path", "Kind", "Size", "Saved", "Actions"], rows), total > PAGE && h("div.row.muted", {}, pages)];
}

/** A page that is served over plain HTTP from another machine has no clipboard, so there the path is only selected. */
async function copy(path, button) {
  getSelection().selectAllChildren(path);
  const copied = await navigator.clipboard?.writeText(path.textContent).then(() => true, () => false);
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
