// Writes numbers, sizes and times for people.

const grouped = new Intl.NumberFormat("en", { maximumFractionDigits: 20 });
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });

/** Formats a number to so many significant digits, without ever rounding its whole part. */
export function number(value, digits = 3) {
  if (value == null) return "–";
  const [size, rounded] = [Math.abs(value), Number(value.toPrecision(digits))];
  if (size && (size < 1e-3 || size >= 1e9)) return rounded.toExponential();
  return grouped.format((size < 10 ** digits ? rounded : Math.round(value)) || 0);
}

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (share) => (share == null ? "–" : `${number(100 * share, 2)}%`);

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(size || 1) / 3), 4);
  return `${number(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function ago(seconds) {
  const [unit, length] = Object.entries({ day: 86400, hour: 3600, minute: 60 }).find(([, each]) => seconds >= each) ?? [];
  return unit ? relative.format(-Math.floor(seconds / length), unit) : "just now";
}

export const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
