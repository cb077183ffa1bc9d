// One chart, drawn by uPlot, with a readout of the values under the cursor. It follows its card's size and the theme.

import { fill, h, swatch } from "./dom.js";
import { number } from "./format.js";
import { colour } from "./theme.js";

const FONT = "11px Inter, system-ui, sans-serif";
const CHARACTER_PIXELS = 7; // in that font, at the most
const DRAG_PIXELS = 6; // a pointer that moves less while it is down has clicked
const STEPS = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
const KINDS = {
  line: (name) => ({ stroke: colour(name), width: 1.75, points: { space: 24, size: 5, fill: colour(name) } }),
  faint: (name) => ({ stroke: colour(name, 0.22), width: 1, points: { show: false } }),
  dots: (name) => ({ stroke: colour(name), paths: () => null, points: { show: true, size: 9, width: 2, fill: colour("--card") } }),
  area: (name) => ({ stroke: colour(name), fill: colour(name, 0.85), width: 0, points: { space: 200, size: 5 } }),
};

/**
 * A series is `{x, y, colour, kind}`. One with a `label` is in the readout, which shows `values` if they are not `y`.
 * Charts with the same `group` share a cursor. `onZoom` turns on dragging. `onPick` gets a click's x and nearest series.
 */
export class Chart {
  constructor(signal, { title, hint = "", height = 170, group, onZoom, onPick, xLabel = (x) => `step ${number(x)}`, xTick = number, xSteps = STEPS }) {
    Object.assign(this, { height, group, onZoom, onPick, xLabel, xTick, xSteps, series: [], view: {} });
    this.tools = h("span.row");
    this.readout = h("div.readout");
    const onblur = () => void (document.querySelector(".plot:hover") || this.point(null)); // the mouse may have the cursor
    const keys = { tabIndex: 0, role: "group", onkeydown: (event) => this.onKey(event), onblur };
    this.area = h("div.plot", { "aria-label": `${title} chart. Arrow keys read its values.`, "--height": `${height}px`, ...keys });
    const heading = h("div.heading", {}, h("h3", {}, title), h("span.muted.hint", { title: hint }, hint), this.tools);
    this.area.classList.toggle("pickable", Boolean(onPick));
    this.element = h("section.card.chart", { "aria-label": title }, heading, this.area, this.readout);

    const sizes = new ResizeObserver(() => this.draw());
    sizes.observe(this.area);
    addEventListener("themechange", () => this.draw({ anew: true }), { signal });
    signal.addEventListener("abort", () => {
      sizes.disconnect();
      this.plot?.destroy();
    });
  }

  /** `view` may have an x `range`, a `log` scale, and an x to `mark`. */
  set(series, view = {}) {
    Object.assign(this, { series, view });
    this.draw();
  }

  draw({ anew = false } = {}) {
    const { series, view, height } = this;
    const width = this.area.clientWidth;
    if (anew) this.shape = null;
    if (!width || !series.length) return;
    const data = uPlot.join(series.map(({ x, y }) => [x, view.log ? y.map((each) => (each > 0 ? each : null)) : y]));
    const shape = JSON.stringify([view.log, series.map((each) => [each.colour, each.kind])]);
    if (shape === this.shape) {
      this.plot.setData(data);
      if (width !== this.plot.width) this.plot.setSize({ width, height });
    } else {
      this.plot?.destroy();
      this.plot = new uPlot({ width, height, ...this.options() }, data, this.area);
      this.plot.over.onpointerdown = ({ clientX }) => void (this.pressedAt = clientX);
      this.plot.over.onclick = ({ clientX }) => void (Math.abs(clientX - this.pressedAt) < DRAG_PIXELS && this.pick());
      this.shape = shape;
    }
    this.read();
  }

  options() {
    const grid = { stroke: colour("--grid"), width: 1 };
    const axis = { stroke: colour("--muted"), font: FONT, ticks: { show: false }, gap: 7 };
    const isFilled = this.series.some((each) => each.kind === "area");
    const labels = (write) => (plot, ticks) => ticks.map((tick) => (tick == null ? "" : write(tick)));
    const yWidth = (plot, written) => CHARACTER_PIXELS * Math.max(5, ...(written ?? []).map((each) => each.length)) + 10;
    const accent = colour("--text", 0.6);
    const yRange = (plot, low, high) => (!low && !high ? [0, 1] : isFilled ? [0, 1.05 * high] : uPlot.rangeNum(low, high, 0.1, true));
    return {
      legend: { show: false },
      padding: [8, 22, 0, 0],
      cursor: {
        y: false,
        sync: this.group && { key: this.group, filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
        // By default, uPlot swallows the click of a pointer that has moved at all.
        drag: { x: Boolean(this.onZoom), y: false, setScale: false, dist: DRAG_PIXELS, click: () => {} },
        bind: { dblclick: () => () => this.onZoom?.(null) },
        points: { size: 7 },
      },
      scales: {
        x: { time: false, range: (plot, low, high) => this.view.range ?? (low === high ? [low - 1, high + 1] : [low, high]) },
        y: this.view.log ? { distr: 3 } : { range: yRange },
      },
      axes: [
        { ...axis, grid: { show: false }, size: 26, space: 72, incrs: this.xSteps, values: labels(this.xTick) },
        { ...axis, grid, size: yWidth, space: 32, values: labels((tick) => number(tick, 10)) }, // close ticks differ late
      ],
      series: [{}, ...this.series.map((each) => KINDS[each.kind](each.colour))],
      hooks: {
        setCursor: [() => this.read()],
        setSelect: [(plot) => this.zoomTo(plot)],
        draw: [(plot) => this.view.mark != null && rule(plot, this.view.mark, accent)],
      },
    };
  }

  zoomTo(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ width: 0, height: 0 }, false);
    const range = [Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))];
    if (width) this.onZoom?.(range);
  }

  /** With no cursor, each series shows its value at the mark, or else its last. */
  read() {
    const x = this.plot?.data[0][this.plot.cursor.idx] ?? this.view.mark;
    const entries = this.series.filter((each) => each.label).map((each) => {
      const values = each.values ?? each.y;
      const value = x == null ? values.findLast((one) => one != null) : values[each.x.indexOf(x)];
      const mark = swatch(each.colour);
      mark.classList.toggle("ring", each.kind === "dots");
      return h("span.entry", {}, mark, h("span.muted.name", {}, each.label), h("b", {}, number(value)));
    });
    fill(this.readout, entries, h("span.muted.at", {}, x == null ? "latest" : this.xLabel(x)));
  }

  pick() {
    const { data, cursor } = this.plot;
    const distance = (each) => {
      const y = data[1 + this.series.indexOf(each)][cursor.idx];
      return y == null ? Infinity : Math.abs(this.plot.valToPos(y, "y") - cursor.top);
    };
    const nearest = this.series.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    if (this.onPick && cursor.idx != null) this.onPick(data[0][cursor.idx], nearest);
  }

  point(index) {
    if (!this.plot) return;
    this.readout.ariaLive = index == null ? "off" : "polite";
    const left = index == null ? -10 : Math.max(this.plot.valToPos(this.plot.data[0][index], "x"), 0);
    this.plot.setCursor({ left, top: index == null ? -10 : 10 }, true, true); // with its hooks, and in its group
  }

  onKey(event) {
    if (!this.plot || event.ctrlKey || event.metaKey || event.altKey) return;
    const [first, last] = this.plot.series[0].idxs;
    const at = this.plot.cursor.idx ?? last + 1;
    const stride = event.shiftKey ? Math.ceil((last - first) / 20) : 1;
    const target = { ArrowLeft: at - stride, ArrowRight: at + stride, Home: first, End: last }[event.key];
    if (target !== undefined) this.point(Math.min(Math.max(target, first), last));
    else if (event.key === "Enter") this.pick();
    else if (event.key === "Escape") this.onZoom?.(null);
    else if (event.key === "+") this.zoomAround(Math.min(at, last), first, last);
    else return;
    event.preventDefault();
  }

  zoomAround(index, first, last) {
    const x = this.plot.data[0];
    const range = [x[Math.ceil((first + index) / 2)], x[Math.floor((index + last) / 2)]];
    if (range[0] < range[1]) this.onZoom?.(range);
  }
}

function rule({ ctx, bbox, valToPos }, x, stroke) {
  ctx.save();
  ctx.fillStyle = stroke;
  ctx.fillRect(Math.round(valToPos(x, "x", true) - devicePixelRatio), bbox.top, 2 * devicePixelRatio, bbox.height);
  ctx.restore();
}
