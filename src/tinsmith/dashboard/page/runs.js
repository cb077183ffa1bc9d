// The view of runs: a list to choose from, their warnings, their curves, and their settings.

import { get, poll } from "./api.js";
import { Curves } from "./curves.js";
import { empty, fill, h, problem, refill, swatch, table } from "./dom.js";
import { RunMetrics } from "./metrics.js";
import { ago, number, text } from "./format.js";
import { link, saveState } from "./url_state.js";

const COLOURS = 8;
const FIRST_SHOWN = 3;
const MAX_UNFILTERED_RUNS = 8; // Up to so many runs are listed without a filter.

export function showRuns(main, { about, state, signal }) {
  const hasTrajectories = about.views.includes("trajectories");
  const [list, notices, nothing, settings] = [h("ul.runs"), h("div.notices"), h("div"), h("div")];
  const settingsTitle = h("summary");
  const settingsBox = h("details.more", {}, settingsTitle, settings);
  const filter = h("input", { type: "search", placeholder: "Filter by name", "aria-label": "Filter runs", hidden: true, oninput: listRuns });
  const curves = new Curves(signal, load);
  const [metricsByRun, slots, opened] = [new Map(), new Map(), new Map()];
  let picked = state.show?.split(",");
  let runs = [];

  function chosen() {
    const newest = runs.filter((run) => run.step || hasTrajectories).sort((a, b) => a.age - b.age).slice(0, FIRST_SHOWN);
    return runs.filter((run) => (picked ? picked.includes(run.id) : newest.includes(run)));
  }

  async function load() {
    const shown = chosen();
    for (const id of slots.keys()) if (!shown.some((run) => run.id === id)) slots.delete(id);
    for (const { id } of shown) {
      if (!metricsByRun.has(id)) metricsByRun.set(id, new RunMetrics(id));
      const taken = new Set(slots.values());
      if (!slots.has(id)) slots.set(id, [...Array(taken.size + 1).keys()].find((slot) => !taken.has(slot)));
    }
    listRuns();
    await Promise.all(shown.map((run) => metricsByRun.get(run.id).refresh(signal, curves.only)));
    draw();
  }

  function listRuns() {
    filter.hidden = runs.length <= MAX_UNFILTERED_RUNS && !filter.value;
    const found = runs.filter((run) => run.name.toLowerCase().includes(filter.value.trim().toLowerCase()));
    refill(list, found.map((run) => ({ ...run, age: run.age == null ? "" : ago(run.age), colour: colourOf(run), isAlone: runs.length === 1 })), drawList);
  }

  const colourOf = ({ id }) => slots.has(id) && `--run-${slots.get(id) % COLOURS}`;

  function pick(ids) {
    picked = ids;
    saveState("runs", { show: ids.join(",") });
    load();
  }

  function drawList(described) {
    const others = (run) => chosen().map(({ id }) => id).filter((id) => id !== run.id);
    return described.map((run) => {
      const onchange = ({ target }) => pick(target.checked ? [...others(run), run.id] : others(run));
      const box = h("input", { type: "checkbox", checked: Boolean(run.colour), "data-key": run.id, onchange });
      const progress = run.steps ? `${number(run.step)} of ${number(run.steps)}` : number(run.step);
      const when = run.live ? h("span.live", {}, "live") : run.age;
      const label = h("label", {}, box, h("b", { title: run.name }, run.name), h("span.muted", { title: run.model }, run.model.split("/").pop()));
      label.append(h("span.muted", {}, `step ${progress}`, when && " · ", when));
      const only = { "aria-label": `Show only ${run.name}`, "data-key": `only ${run.id}`, onclick: () => pick([run.id]) };
      return h("li", { "--colour": `var(${run.colour || "--muted"})` }, label, !run.isAlone && h("button", only, "only"));
    });
  }

  function draw() {
    const shown = chosen().map((run) => ({ ...run, colour: colourOf(run), metrics: metricsByRun.get(run.id) })).filter((run) => run.colour);
    const reports = shown.map(({ id, name, colour, metrics }) => ({ id, name, colour, warnings: metrics.warnings, problems: metrics.problems }));
    refill(notices, reports, () => drawNotices(reports, opened));
    curves.show(shown);
    const hasSteps = shown.some((run) => run.metrics.names.length);
    curves.controls.hidden = !hasSteps;
    refill(nothing, [runs.length > 0, shown.length > 0, hasSteps], () => !hasSteps && whyEmpty(runs, shown, hasTrajectories));
    settingsBox.hidden = !shown.length;
    settingsTitle.textContent = shown.length > 1 ? "Settings that differ" : "Settings";
    refill(settings, shown.map((run) => [run.name, run.metrics.settings]), drawSettings);
  }

  const side = h("aside.side.stack", { "aria-label": "Runs" }, filter, list);
  fill(main, h("div.split", {}, side, h("div.stack", {}, notices, nothing, curves.controls, curves.main, curves.more, settingsBox)));
  curves.controls.hidden = curves.more.hidden = settingsBox.hidden = true;
  poll(signal, async () => {
    runs = await get("runs", signal);
    side.hidden = !runs.length;
    await load();
  });
}

function whyEmpty(runs, shown, isFolder) {
  if (!isFolder && !runs.some((run) => run.step)) {
    return empty("No curves yet", "Train with the SDK, and each optim_step adds a point. Curves begin again when the server restarts.");
  }
  if (!runs.length) return empty("No runs yet", "A run shows here as soon as ", h("code", {}, "tinsmith train"), " begins it in these folders.");
  return shown.length ? empty("No steps yet", "Curves show after the first one.") : empty("No run is chosen", "Tick one or more.");
}

/** Draws one warning for all runs with the same diagnostic, folded if it is over. `opened` has the reader's own choices. */
function drawNotices(runs, opened) {
  const found = runs.flatMap((run) => run.warnings.map((warning) => ({ ...run, ...warning })));
  const warnings = [...new Set(found.map(({ symptom }) => symptom))].map((symptom) => {
    const cases = found.filter((each) => each.symptom === symptom);
    const kind = cases.some(({ ongoing }) => ongoing) ? "warning" : "past";
    const key = `${kind} ${symptom}`;
    const onclick = () => void opened.set(key, !box.open);
    const summary = h("summary", { "data-key": key, onclick }, h("b", {}, symptom), cases.map(drawCase));
    const looks = cases.map(({ id, name, last }) => {
      const properties = { href: link("trajectories", { run: id, step: last }), "data-key": `${key} ${id}` };
      return [" ", h("a", properties, `See step ${number(last)}`, cases.length > 1 && ` of ${name}`)];
    });
    const box = h(`details.notice.${kind}`, { open: opened.get(key) ?? kind === "warning" }, summary, h("p", {}, cases[0].advice, looks));
    return box;
  });
  return [runs.map(({ name, problems }) => problems.map((message) => problem(h("b", {}, name), " ", message))), warnings];
}

function drawCase({ name, colour, first, last, count, ongoing }) {
  const steps = count === 1 ? `step ${number(last)}` : `${number(count)} of steps ${number(first)} to ${number(last)}`;
  return h("span.muted.case", {}, swatch(colour), ` ${name}, ${steps}`, !ongoing && ", and not since");
}

function drawSettings(runs) {
  const flat = runs.map(([, settings]) => new Map(flattened(settings)));
  const keys = [...new Set(flat.flatMap((each) => [...each.keys()]))];
  const rows = keys.map((key) => [key, ...flat.map((each) => each.get(key) ?? "–")]);
  const shown = rows.filter(([, first, ...rest]) => !rest.length || rest.some((value) => value !== first));
  const cells = shown.map((row) => row.map((value) => h("code", {}, value)));
  return h("div.card", {}, shown.length ? table(["Key", ...runs.map(([name]) => name)], cells) : h("p.muted", {}, "None."));
}

function flattened(value, key = "") {
  const isTable = (each) => each !== null && typeof each === "object";
  if (!isTable(value) || (Array.isArray(value) && !value.some(isTable))) return [[key, text(value)]];
  return Object.entries(value).flatMap(([name, inner]) => flattened(inner, key ? `${key}.${name}` : name));
}
