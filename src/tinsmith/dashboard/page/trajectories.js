// The view of trajectories: choose a run, a step and a group, and read its attempts side by side.

import { get, poll, abortingPrevious } from "./api.js";
import { Chart } from "./chart.js";
import { empty, field, fill, h, options, problem, refill, toggle } from "./dom.js";
import { RunMetrics } from "./metrics.js";
import { number } from "./format.js";
import { bestFirst, drawGroup } from "./group.js";
import { metricsOf, overlaid, PANELS, usualSmoothing } from "./panels.js";
import { link, saveState } from "./url_state.js";

const [REWARD] = PANELS;
const ORDERS = {
  varied: ["Most varied rewards", (group) => -group.spread],
  lowest: ["Lowest reward", (group) => group.mean ?? -Infinity],
  highest: ["Highest reward", (group) => -(group.mean ?? -Infinity)],
  sampled: ["As sampled", (group) => group.row],
};

export function showTrajectories(main, { state, selected, signal }) {
  const at = { run: state.run, log: state.log === "eval" ? "eval" : "metrics", step: Number(state.step), row: Number(state.row) };
  let [metrics, saved, groups] = [null, { metrics: [], eval: [] }, []];
  let source = ""; // the path of `groups`, which lags behind `at` while a step loads
  const [renewStep, renewGroup] = [abortingPrevious(signal), abortingPrevious(signal)];
  const steps = () => saved[at.log];

  const run = h("select", { onchange: () => (location.hash = link("trajectories", { ...at, run: run.value })) });
  const log = h("select", { onchange: () => goTo(at.step, log.value) });
  const step = h("input", { type: "number", min: 0, onchange: () => goTo(step.valueAsNumber) });
  const earlier = h("button", { "aria-label": "Earlier step", title: "Key: [", onclick: () => moveStep(-1) }, "←");
  const later = h("button", { "aria-label": "Later step", title: "Key: ]", onclick: () => moveStep(1) }, "→");
  const order = h("select", { onchange: () => drawGroups() }, options(Object.entries(ORDERS).map(([key, [name]]) => [key, name])));
  const failed = toggle("With failures", { onchange: () => drawGroups() });
  const chart = new Chart(signal, { title: "Reward", hint: "click a step to open it", height: 96, onPick: (x, series) => goTo(x, series.log) });
  const [list, notices, reading] = [h("ul.groups", { "aria-label": "Groups" }), h("div.notices"), h("div.stack")];
  const side = h("aside.side.stack", {}, h("div.controls", {}, field("Order", order), failed), list);
  const keys = h("span.muted", {}, ["[", "]"].map((key) => h("kbd", {}, key)), " step ", ["j", "k"].map((key) => h("kbd", {}, key)), " group");
  const controls = h("div.controls", {}, field("Run", run), field("From", log), h("span.row", {}, field("Step", step), earlier, later), keys);
  side.hidden = chart.element.hidden = true;
  fill(main, h("div.stack", {}, controls, chart.element, notices, h("div.split.wide", {}, side, reading)));

  function drawSteps() {
    const kinds = [["metrics", "Training"], ["eval", "Evaluation"]].filter(([name]) => saved[name].length);
    refill(log, kinds, options);
    log.value = at.log;
    earlier.ariaDisabled = !(steps()[0] < at.step);
    later.ariaDisabled = !(steps().at(-1) > at.step);
    const runs = [{ name: "training", colour: "--run-0", metrics }];
    const series = overlaid(runs, REWARD, usualSmoothing(runs));
    chart.element.hidden = Boolean(metrics.cursor) && !series.length;
    chart.set(series, { mark: at.step });
  }

  /** Goes to the nearest step that has trajectories, or the last. Evaluations ask the same rows, so the row is kept. */
  async function goTo(wanted, from = at.log, row = from === "eval" && at.log === "eval" ? at.row : NaN) {
    at.log = [from, "metrics", "eval"].find((name) => saved[name].length);
    if (!at.log) return (at.log = from);
    const distance = (each) => Math.abs(each - wanted);
    at.step = step.value = steps().reduceRight((best, each) => (distance(each) < distance(best) ? each : best));
    drawSteps();
    const path = `runs/${at.run}/trajectories/${at.log}/${at.step}`;
    const found = await get(path, renewStep()).catch((error) => {
      if (error.status !== 404) throw error;
      return { groups: [], failed: [], problems: [error.message] };
    });
    renewGroup();
    const withFailures = new Set(found.failed);
    [source, groups] = [path, found.groups.map((group) => ({ ...scored(group), failed: withFailures.has(group.row) }))];
    fill(notices, found.problems.map((each) => problem(each)));
    side.hidden = !groups.length;
    failed.hidden = !failed.control.checked && !withFailures.size;
    if (groups.length) await open(groups.some((group) => group.row === row) ? row : (listed()[0] ?? groups[0]).row);
    else fill(reading, empty("This step has no trajectories"));
  }

  async function open(row) {
    at.row = row;
    saveState("trajectories", at);
    drawGroups();
    fill(reading, drawGroup(await get(`${source}/${row}`, renewGroup())));
  }

  function listed() {
    const key = ORDERS[order.value][1];
    return groups.filter((group) => !failed.control.checked || group.failed).sort((a, b) => key(a) - key(b) || 0);
  }

  function drawGroups() {
    const low = groups.reduce((least, group) => Math.min(least, group.low), 0);
    const high = groups.reduce((most, group) => Math.max(most, group.high), low + 1e-9);
    const pip = (reward) => (reward === null ? h("i.failed") : h("i", { "--share": (reward - low) / (high - low) }));
    const item = (group) => {
      const properties = { "aria-current": group.row === at.row, "data-key": group.row, onclick: () => open(group.row) };
      const score = h("span.row", {}, h("b", {}, number(group.mean)), h("span.pips", {}, group.rewards.map(pip)));
      return h("li", {}, h("button", properties, h("span.preview", {}, group.prompt), score));
    };
    refill(list, [at, listed()], ([, shown]) => (shown.length ? shown.map(item) : h("li.muted", {}, "No rollout failed in this step.")));
  }

  function moveStep(by) {
    const next = steps()[steps().indexOf(at.step) + by];
    if (next !== undefined) goTo(next);
  }

  function moveGroup(by) {
    const next = listed()[listed().findIndex((group) => group.row === at.row) + by];
    if (next) open(next.row);
    list.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  }

  const shortcuts = { "[": () => moveStep(-1), "]": () => moveStep(1), k: () => moveGroup(-1), j: () => moveGroup(1) };
  const onKey = (event) => event.target.matches("select, [type=number]") || event.metaKey || (event.ctrlKey && !event.altKey) || shortcuts[event.key]?.();
  addEventListener("keydown", onKey, { signal });

  poll(signal, async () => {
    const runs = await get("runs", signal);
    controls.hidden = !runs.length;
    if (!runs.length) return fill(reading, empty("No runs yet"));
    if (!metrics && !runs.some(({ id }) => id === at.run)) at.run = likeliest(runs, selected).id;
    refill(run, runs.map(({ id, name }) => [id, name]), (pairs) => options(pairs, at.run));
    metrics ??= new RunMetrics(at.run);
    saved = await get(`runs/${at.run}/trajectories`, signal);
    if (!saved.metrics.length && !saved.eval.length) {
      const why = "An RL run keeps them from its first step, unless save_trajectories is off. SFT samples nothing.";
      return fill(reading, empty("This run has no trajectories", why));
    }
    if (!groups.length) await goTo(at.step, at.log, at.row); // before the curve, which a long run takes longer to give
    await metrics.refresh(signal, metricsOf([REWARD]));
    drawSteps();
  });
}

/** Returns the newest of the runs that are selected in the view of runs, or else of all runs. */
function likeliest(runs, selected) {
  const wanted = runs.filter(({ id }) => selected.includes(id));
  return (wanted.length ? wanted : runs).reduce((a, b) => ((b.age ?? Infinity) < (a.age ?? Infinity) ? b : a));
}

function scored(group) {
  const rewards = group.rewards.toSorted(bestFirst);
  const earned = rewards.filter((reward) => reward !== null);
  const mean = earned.length ? earned.reduce((a, b) => a + b) / earned.length : null;
  const spread = earned.reduce((sum, reward) => sum + (reward - mean) ** 2, 0);
  return { ...group, rewards, mean, spread, high: earned[0] ?? 0, low: earned.at(-1) ?? 0 };
}
