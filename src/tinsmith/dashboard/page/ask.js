// Asks a base model and a checkpoint the same prompt, through the OpenAI routes, and streams both replies.

import { abortingPrevious, request } from "./api.js";
import { card, field, fill, h, options, problem, refill, toggle } from "./dom.js";
import { count } from "./format.js";

export class Ask {
  constructor(signal) {
    Object.assign(this, { renew: abortingPrevious(signal), isChosen: false, bases: new Map() });
    const onkeydown = (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      form.requestSubmit();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      this.ask();
    };
    const stop = () => {
      this.renew();
      this.stop.hidden = true;
    };
    this.prompt = h("textarea", { rows: 3, required: true, "aria-label": "Prompt", placeholder: "A prompt for both. Ctrl+Enter asks." });
    this.base = h("select");
    this.checkpoint = h("input.grow", { placeholder: "tinker://…", spellcheck: false, oninput: () => this.typed() });
    this.checkpoint.setAttribute("list", "checkpoint-paths");
    this.paths = h("datalist", { id: "checkpoint-paths" });
    this.temperature = h("input", { type: "number", required: true, min: 0, max: 2, step: "any", value: 0 });
    this.length = h("input", { type: "number", required: true, min: 1, value: 128 });
    this.chat = toggle("Use the chat template", { checked: true });
    this.stop = h("button", { type: "button", hidden: true, onclick: stop }, "Stop");
    this.replies = h("div.attempts", { "--narrowest": "20rem" });
    const form = h(
      "form.stack",
      { onsubmit, onkeydown },
      h("div.controls", {}, field("Base model", this.base), field("Checkpoint", this.checkpoint), this.paths),
      this.prompt,
      h("div.controls", {}, h("button.primary", {}, "Ask"), this.stop, field("Temperature", this.temperature), field("Most tokens", this.length), this.chat),
    );
    this.element = card("Ask the base model and a checkpoint", h("div.stack", {}, form, this.replies));
  }

  /** The form begins with the newest checkpoint, or else a model that is served by name, and never replaces what the user has typed. */
  offer(models, named, checkpoints) {
    const usable = checkpoints.filter((each) => each.checkpoint_type !== "external" && models.includes(each.base_model));
    for (const [name, base] of Object.entries(named)) usable.push({ tinker_path: name, base_model: base });
    for (const each of usable) this.bases.set(each.tinker_path, each.base_model);
    refill(this.base, models.map((name) => [name, name]), options);
    refill(this.paths, usable.map((each) => [each.tinker_path, ""]), options);
    if (!this.isChosen && usable.length) {
      this.checkpoint.value = usable[0].tinker_path;
      this.typed();
    }
  }

  choose({ tinker_path: path }) {
    this.checkpoint.value = path;
    this.typed();
    this.prompt.focus();
  }

  typed() {
    this.isChosen = true;
    this.base.value = this.bases.get(this.checkpoint.value) ?? this.base.value;
  }

  async ask() {
    const [signal, prompt] = [this.renew(), this.prompt.value];
    const [route, input] = this.chat.control.checked ? ["chat/completions", { messages: [{ role: "user", content: prompt }] }] : ["completions", { prompt }];
    const settings = { temperature: this.temperature.valueAsNumber, max_tokens: this.length.valueAsNumber, seed: Math.floor(Math.random() * 2 ** 31) };
    const body = { ...input, ...settings, stream: true, stream_options: { include_usage: true } };
    const sides = [["Base model", this.base.value], ["Checkpoint", this.checkpoint.value.trim()]].filter(([, model]) => model);
    fill(this.replies);
    this.stop.hidden = false;
    await Promise.all(sides.map(([title, model]) => this.stream(title, route, { ...body, model }, signal)));
    if (!signal.aborted) this.stop.hidden = true;
  }

  async stream(title, route, body, signal) {
    const [text, state] = [h("div.text"), h("span.muted", { role: "status" }, "waiting")];
    const reply = h("article.card.stack.reply", { "aria-label": `${title} reply` }, h("div.heading", {}, h("b", { title: body.model }, title), state), text);
    this.replies.append(reply);
    reply.scrollIntoView({ block: "nearest" });
    try {
      let isCut = false;
      for await (const { choices: [choice] = [], usage, error } of events(await request(`v1/${route}`, signal, body))) {
        if (error) throw new Error(error.message);
        const thought = choice?.delta?.reasoning_content;
        if (thought) text.append(h("span.muted", {}, thought));
        text.append(choice?.delta?.content ?? choice?.text ?? "");
        isCut ||= choice?.finish_reason === "length";
        state.textContent = usage ? count(usage.completion_tokens, "token") + (isCut ? ", cut off" : "") : "writing";
      }
    } catch (error) {
      state.textContent = signal.aborted ? "stopped" : "failed";
      if (!signal.aborted) reply.append(problem(error.message));
    }
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", read; !(read = await reader.read()).done; ) {
    const lines = (unread + read.value).split("\n");
    unread = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}
