// One group: the prompt once, and then each attempt's turns, tool calls and results.

import { h, problem } from "./dom.js";
import { count, number, text } from "./format.js";
import { drawTokens, legend } from "./tokens.js";

const FOLDED_CHARACTERS = 1200;

const withoutFolder = (place) => place.replace(/^\/.*\//, "");

/** Compares rewards. An attempt that was left out has a null reward, and comes last. */
export const bestFirst = (a, b) => (b ?? -Infinity) - (a ?? -Infinity) || 0;

export function drawGroup({ prompt, attempts, origin, data_source: source, answer }) {
  const details = [
    answer != null && h("span", {}, h("span.muted", {}, "Answer "), h("code", {}, text(answer))),
    h("span.muted", { title: text(origin ?? "") }, [source, origin].filter(Boolean).map(text).map(withoutFolder).join(" · ")),
  ];
  const best = attempts.toSorted((a, b) => bestFirst(a.reward, b.reward));
  const turns = attempts.flatMap((attempt) => attempt.messages.flatMap((message) => message.turn ?? []));
  const isLong = turns.length > attempts.length || turns.some((turn) => turn.tokens > 60);
  return [
    h("section.card.stack", { "aria-label": "Prompt" }, prompt.map((message) => drawMessage(message)), h("div.controls", {}, details)),
    legend(turns.some((turn) => turn.pieces.length)),
    h("div.attempts", { "--narrowest": isLong ? "23rem" : "17rem" }, best.map(drawAttempt)),
  ];
}

function drawAttempt(attempt, index) {
  const card = (...content) => h("article.card.attempt.stack", { "aria-label": `Attempt ${index + 1}` }, content);
  if (attempt.failure != null && attempt.reward == null) return card(h("b", {}, "Failed, and left out"), problem(attempt.failure));
  const { reward, advantage, trained, messages, metrics } = attempt;
  const effect = !trained ? "untrained" : advantage < 0 ? "down" : "up";
  const verdict = !trained ? "not trained" : advantage == null ? "in the update" : `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`;
  const heading = h("div.heading", {}, h("span", {}, h("span.muted", {}, "Reward "), h("b.reward", {}, number(reward))), h(`span.tag.${effect}`, {}, verdict));
  const several = messages.filter((message) => message.turn).length > 1;
  const measures = Object.entries(metrics).map(([name, value]) => `${name} ${typeof value === "number" ? number(value) : text(value)}`);
  const failure = attempt.failure != null && problem(attempt.failure);
  return card(heading, failure, messages.map((message) => drawMessage(message, effect, several)), measures.length > 0 && h("p.muted.small", {}, measures.join(" · ")));
}

function drawMessage({ role, text: content, calls, turn }, effect, several) {
  const about = turn ? [several && `turn ${turn.number}`, count(turn.tokens, "token"), several && turn.reward && `reward ${number(turn.reward)}`] : [];
  const label = h("div.role", {}, h("b", {}, role), about.filter(Boolean).join(" · "), turn?.stop === "length" && h("span.tag.cut", {}, "cut off"));
  const body = turn?.pieces.length ? drawTokens(turn, effect) : turn ? h("div.text.sampled", {}, h(`span.${effect}`, {}, content)) : folded(content);
  return h("div.message", { "data-role": turn ? "turn" : role }, label, body, calls.map(drawCall));
}

function folded(content) {
  if (content.length <= FOLDED_CHARACTERS) return h("div.text", {}, content);
  const summary = h("summary", {}, `${content.slice(0, 120)}… `, h("span.muted", {}, count(content.length, "character")));
  return h("details", {}, summary, h("div.text", {}, content));
}

function drawCall({ name, arguments: given, problem: fault }) {
  if (fault) return problem(h("b", {}, "Broken tool call"), " ", text(fault));
  const entries = given !== null && typeof given === "object" ? Object.entries(given) : [["arguments", given ?? ""]];
  const rows = entries.map(([key, value]) => [h("dt", {}, key), h("dd", {}, text(value))]);
  return h("div.call", {}, h("div", {}, h("span.muted", {}, "calls "), h("b", {}, text(name))), h("dl", {}, rows));
}
