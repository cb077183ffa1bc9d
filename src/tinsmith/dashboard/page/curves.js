// The charts of the chosen runs, with the controls that they share.

import { Chart } from "./chart.js";
import { field, fill, h, options, toggle } from "./dom.js";
import { metricsOf, overlaid, PANELS, PHASES, phasesOf, stacked, usualSmoothing } from "./panels.js";
import { link } from "./url_state.js";

const SMOOTHINGS = [0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99];
const TIMES = ["step", ...PHASES].map((phase) => [`time/${phase}`, phase === "step" ? "whole step" : phase]);
const IN_PANELS = metricsOf(PANELS);

const canBeLog = ({ kind, y }) => kind !== "area" && y.some((each) => each > 0) && !y.some((each) => each < 0);

const read = (step, { run, log }) => (location.hash = link("trajectories", { run, log, step }));

/** The charts of the chosen runs. `only` lists the metrics to fetch; to get all, the class empties it and calls `reload`. */
export class Curves {
  constructor(signal, reload) {
    Object.assign(this, { signal, runs: [], charts: new Map(), range: null, isSmoothingChosen: false });
    this.only = [...IN_PANELS, ...TIMES.map(([name]) => name)];
    const draw = () => this.draw();
    const chooseSmoothing = () => {
      this.isSmoothingChosen = true;
      draw();
    };
    this.smoothing = h("input", { type: "range", min: 0, max: SMOOTHINGS.length - 1, value: 0, oninput: chooseSmoothing });
    this.log = toggle("Log scale", { onchange: draw });
    this.reset = h("button", { onclick: () => this.zoom(null) }, "Show all steps");
    this.dragHint = h("span.muted", {}, "Drag across a chart to zoom.");
    this.controls = h("div.controls", {}, field("Smoothing", this.smoothing), this.log, this.reset, this.dragHint);

    const ontoggle = () => {
      this.only = [];
      draw();
      reload();
    };
    this.phase = h("select", { "aria-label": "Phase", onchange: draw }, options(TIMES));
    this.filter = h("input", { type: "search", placeholder: "Filter by name", "aria-label": "Filter metrics", oninput: draw });
    [this.main, this.others, this.summary] = [h("div.charts"), h("div.charts"), h("summary")];
    this.more = h("details.more", { ontoggle }, this.summary, this.filter, this.others);
  }

  show(runs) {
    const signature = JSON.stringify(runs.map((run) => [run.id, run.colour, run.metrics.revision]));
    if (signature === this.signature) return;
    Object.assign(this, { runs, signature });
    if (!this.isSmoothingChosen) this.smoothing.value = SMOOTHINGS.indexOf(usualSmoothing(runs));
    this.draw();
  }

  zoom(range) {
    this.range = range;
    this.draw();
  }

  draw() {
    const { runs } = this;
    const smoothing = SMOOTHINGS[this.smoothing.value];
    [this.reset.hidden, this.dragHint.hidden] = [!this.range, Boolean(this.range)];

    const layers = runs.length === 1 ? stacked(runs[0], smoothing) : [];
    const time = { title: "Time by phase", hint: "seconds", names: [this.phase.value], tools: this.phase };
    this.phase.hidden = layers.length > 0;
    const main = PANELS.map((panel) => [panel, overlaid(runs, panel, smoothing)]);
    const hasPhases = runs.some((run) => phasesOf(run).length);
    const times = layers.length ? layers : overlaid(runs, time, smoothing);
    if (!times.length && this.phase.selectedIndex) {
      this.phase.selectedIndex = 0;
      return this.draw();
    }
    this.place(this.main, hasPhases ? [...main, [time, times]] : main);

    const names = [...new Set(runs.flatMap((run) => run.metrics.names))].filter((name) => !IN_PANELS.includes(name)).sort();
    const wanted = this.more.open ? names.filter((name) => name.includes(this.filter.value.trim())) : [];
    this.summary.textContent = `${names.length} more metrics`;
    this.more.hidden = !names.length;
    this.place(this.others, wanted.map((title) => [{ title }, overlaid(runs, { names: [title] }, smoothing)]));
  }

  /** A chart that stays is not moved, so it keeps the focus. */
  place(grid, panels) {
    const elements = panels.filter(([, series]) => series.length).map(([panel, series]) => {
      if (!this.charts.has(panel.title)) {
        const made = new Chart(this.signal, { ...panel, group: "runs", onZoom: (range) => this.zoom(range), onPick: panel.leads && read });
        made.element.classList.toggle("leads", Boolean(panel.leads));
        fill(made.tools, panel.tools);
        this.charts.set(panel.title, made);
      }
      const chart = this.charts.get(panel.title);
      chart.set(series, { range: this.range, log: this.log.control.checked && series.every(canBeLog) });
      return chart.element;
    });
    const isSame = elements.length === grid.children.length && elements.every((each, at) => each === grid.children[at]);
    if (!isSame) fill(grid, elements);
  }
}
