// Writes numbers, sizes and times for people.

const plain = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });

export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return Number(value.toPrecision(3)).toExponential();
  return (size < 1000 ? plain : whole).format(value + 0 || 0);
}

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (share) => `${plain.format(Number((100 * share).toPrecision(2)))}%`;

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(size || 1) / 3), 4);
  return `${plain.format(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function ago(seconds) {
  const [unit, length] = Object.entries({ day: 86400, hour: 3600, minute: 60 }).find(([, each]) => seconds >= each) ?? [];
  return unit ? relative.format(-Math.floor(seconds / length), unit) : "just now";
}

export const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
