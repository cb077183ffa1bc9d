// One run's metrics, kept up to date by fetching only the rows that are new, and the columns that are drawn.

import { get } from "./api.js";

export class RunMetrics {
  constructor(id) {
    Object.assign(this, { id, cursor: "", revision: 0, tables: {}, names: [], warnings: [], problems: [], settings: {} });
    this.known = new Map();
    this.last = Promise.resolve();
  }

  /** Fetches the new rows of the metrics in `only`, or of all if it is empty. It waits for the previous call's cursor. */
  refresh(signal, only) {
    const wanted = String(new URLSearchParams(only.map((name) => ["only", name])));
    const next = async () => {
      const cursor = wanted === this.wanted ? this.cursor : "";
      this.take({ ...(await get(`runs/${encodeURIComponent(this.id)}?cursor=${cursor}&${wanted}`, signal)), wanted });
    };
    return (this.last = this.last.then(next, next));
  }

  take({ whole, tables, ...rest }) {
    if (whole) this.tables = {};
    if (whole || rest.cursor !== this.cursor) {
      this.known.clear();
      this.revision++;
    }
    for (const [log, columns] of Object.entries(tables)) {
      const table = (this.tables[log] ??= new Map());
      const before = table.get("step")?.length ?? 0;
      for (const [name, values] of Object.entries(columns)) {
        table.set(name, (table.get(name) ?? Array(before).fill(null)).concat(values));
      }
    }
    Object.assign(this, rest);
  }

  /** Returns a metric's `{x, y}` in the order of the steps, or undefined. Where a step was logged twice, the later row counts. */
  series(name) {
    const table = Object.values(this.tables).find((each) => each.has(name));
    if (table && !this.known.has(name)) {
      let [x, y] = [table.get("step"), table.get(name)];
      if (x.some((step, index) => step <= x[index - 1])) {
        const rows = [...new Map(x.map((step, index) => [step, y[index]]))].sort((a, b) => a[0] - b[0]);
        [x, y] = [rows.map((row) => row[0]), rows.map((row) => row[1])];
      }
      this.known.set(name, { x, y });
    }
    return this.known.get(name);
  }
}
