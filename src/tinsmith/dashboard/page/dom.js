// Builds elements. A string is only ever a text node, so nothing that a model or a user wrote can become markup.

/** `kind` is a tag with its classes, as in "p.muted". Properties that start with "aria-" or "--" are set as such. */
export function h(kind, properties = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  fill(element, children);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
}

const drawn = new WeakMap();

/** Draws again only if `data` has changed. Focus stays with the element that has the same `data-key`. */
export function refill(element, data, draw) {
  const signature = JSON.stringify(data);
  if (drawn.get(element) === signature) return;
  drawn.set(element, signature);
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  fill(element, draw(data));
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);

export const toggle = (label, properties) => h("label.row", {}, h("input", { type: "checkbox", ...properties }), label);

export const options = (pairs, chosen) =>
  pairs.map(([value, label]) => h("option", { value, selected: value === chosen }, label));

export const swatch = (colour) => h("span.swatch", { "--colour": `var(${colour})` });

export const empty = (title, ...advice) => h("div.empty", {}, h("h2", {}, title), h("p", {}, advice));

export const problem = (...text) => h("p.notice.problem", { role: "status" }, text);

export const card = (title, ...content) => h("section.card", { "aria-label": title }, h("h2", {}, title), content);

export function table(headings, rows) {
  const head = h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading)));
  const body = rows.map((cells) => h("tr", {}, cells.map((cell) => h("td", {}, cell))));
  return h("div.scroll", {}, h("table", {}, h("thead", {}, head), h("tbody", {}, body)));
}
