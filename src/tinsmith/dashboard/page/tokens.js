// Shades a turn's tokens: the hue says how they were trained, and the depth how unlikely the sampler found them.

import { h } from "./dom.js";
import { number, percent } from "./format.js";

const tip = document.body.appendChild(h("div.tip", { role: "status", hidden: true }));

const shaded = (effect, probability, text) => h(`span.token.${effect}`, { "--surprise": (1 - probability).toFixed(2) }, text);

export function drawTokens({ pieces, logprobs, masked, opening }, effect) {
  const leftOut = new Set(masked);
  const details = new Map();
  let logprob = 0;
  pieces.forEach((piece, index) => {
    logprob += logprobs[index] ?? 0;
    if (!piece && index < pieces.length - 1) return; // part of a character, which the next token completes
    const own = leftOut.has(index) ? "untrained" : effect;
    details.set(shaded(own, Math.exp(logprob), piece.replaceAll("\n", "↵\n")), { piece, logprob, own });
    logprob = 0;
  });

  const spans = [...details.keys()];
  let current = null;
  function point(span) {
    current?.classList.remove("current");
    current = details.has(span) ? span : null;
    tip.hidden = !current;
    if (!current) return;
    const { piece, logprob, own } = details.get(span);
    const { left, bottom } = span.getBoundingClientRect();
    span.classList.add("current");
    tip.textContent = `${JSON.stringify(piece)}  ${percent(Math.exp(logprob))}  log p ${number(logprob)}  ${own === "untrained" ? "not trained" : "trained"}`;
    Object.assign(tip.style, { left: `${Math.min(left, innerWidth - tip.offsetWidth - 20)}px`, top: `${bottom + 6}px` });
  }
  function onkeydown(event) {
    const at = spans.indexOf(current);
    const target = spans[{ ArrowLeft: Math.max(at - 1, 0), ArrowRight: at + 1, Home: 0, End: spans.length - 1 }[event.key]];
    if (!target) return;
    event.preventDefault();
    target.scrollIntoView({ block: "nearest" });
    point(target);
  }
  const leave = () => point(null);
  const events = { onkeydown, onblur: leave, onpointerleave: leave, onpointerover: ({ target }) => point(target) };
  return h("div.text.sampled", { tabIndex: 0, role: "group", "aria-label": "Sampled tokens. Arrow keys read their probabilities.", ...events }, opening, spans);
}

export function legend(hasTokens) {
  tip.hidden = true;
  if (!hasTokens) return h("p.muted.small", {}, "These trajectories were saved without the probabilities of their tokens.");
  const effects = [["up", "trained towards"], ["down", "trained against"], ["untrained", "not trained"]];
  const scale = [1, 0.75, 0.5, 0.25, 0.01].map((probability) => shaded("untrained", probability, percent(probability)));
  return h("div.controls.small", {}, effects.map(([effect, name]) => shaded(effect, 0.7, name)), h("span", {}, h("span.muted", {}, "Probability "), scale));
}

addEventListener("hashchange", () => (tip.hidden = true));
