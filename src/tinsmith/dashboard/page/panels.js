// Which metrics make which charts, and how their series look.

export const PANELS = [
  { title: "Reward", names: ["reward/mean"], heldOut: "eval/all/reward", hint: "click a step to read its rollouts", leads: true },
  { title: "Loss", names: ["loss", "loss/policy"], heldOut: "eval/all/loss" },
  { title: "Entropy", names: ["entropy"], hint: "nats a token" },
  { title: "Gradient norm", names: ["grad_norm"], hint: "before clipping" },
  { title: "Length", names: ["length/mean"], hint: "tokens sampled in a rollout" },
  { title: "Sampler–trainer gap", names: ["gap/mean"], hint: "in log-probability" },
  { title: "Throughput", names: ["tokens_per_second"], hint: "tokens trained a second" },
];

export const PHASES = ["publish", "sample", "score", "train"];

export const phasesOf = ({ metrics }) => PHASES.filter((phase) => metrics.series(`time/${phase}`));

export const metricsOf = (panels) => panels.flatMap(({ names, heldOut = [] }) => names.concat(heldOut));

/** The smoothing to begin with. */
export function usualSmoothing(runs) {
  const longest = Math.max(0, ...runs.map(({ metrics }) => metrics.series("step")?.x.length ?? 0));
  return longest > 2000 ? 0.98 : longest > 100 ? 0.9 : 0;
}

/** A run is `{name, colour, metrics}`. Each series says which `run` and `log` it is from. */
export function overlaid(runs, { names, heldOut }, smoothing) {
  return runs.flatMap(({ name: label, colour, metrics }) => {
    const found = names.map((name) => metrics.series(name)).find(Boolean);
    const evaluated = metrics.series(heldOut);
    const own = { colour, run: metrics.id, log: "metrics" };
    const dots = evaluated ? [{ ...evaluated, ...own, log: "eval", kind: "dots", label: "held out" }] : [];
    if (!found) return dots;
    if (!smoothing || names[0].startsWith("eval/")) return [{ ...found, ...own, kind: "line", label }, ...dots];
    const line = { x: found.x, y: smoothed(found.y, smoothing), values: found.y, ...own, kind: "line", label };
    return [{ ...found, ...own, kind: "faint" }, line, ...dots];
  });
}

/** One run's phases, each on top of the one before. The tallest is drawn first. */
export function stacked(run, smoothing) {
  let below = [];
  const layers = phasesOf(run).map((phase) => {
    const { x, y } = run.metrics.series(`time/${phase}`);
    below = smoothed(y, smoothing).map((each, index) => each + (below[index] ?? 0));
    return { x, y: below, values: y, colour: `--phase-${phase}`, kind: "area", label: phase };
  });
  return layers.reverse();
}

/** An exponential moving average, corrected so that it does not start from zero. */
function smoothed(values, weight) {
  let [sum, total] = [0, 0];
  return values.map((value) => {
    if (value == null) return null;
    sum = weight * sum + value;
    total = weight * total + 1;
    return sum / total;
  });
}
