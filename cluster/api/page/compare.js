// Sends one prompt to the ticked models, and shows their answers side by side. All answers share one
// stream, because a browser opens only six connections to a host.

import { Latest, events } from "./api.js";
import { $, h, render } from "./dom.js";
import { tickedNames } from "./picker.js";
import { onReset } from "./state.js";
import { badge } from "./widgets.js";

const MOST_MODELS = 32; // the limit of `v1/compare`
// Each phase of an answer: its badge's tone and text.
const PHASES = {
  waiting: ["plain", "Waiting"],
  streaming: ["accent", "Streaming"],
  done: ["good", "Done"],
  cut: ["warn", "Cut at the token limit"],
  stopped: ["plain", "Stopped"],
  failed: ["bad", "Failed"],
};

const request = new Latest();
let answers = new Map(); // by model

const isOpen = ({ phase }) => phase === "waiting" || phase === "streaming";

function card([model, answer]) {
  const { phase, thought, text, error } = answer;
  return h(
    "article",
    { key: model, class: phase, "aria-busy": String(isOpen(answer)) },
    h("div", { class: "heading" }, h("h3", {}, model), badge(...PHASES[phase])),
    thought !== "" && h("details", { open: true }, h("summary", {}, "Thoughts"), h("p", { class: "thought" }, thought)),
    h("p", { class: "text" }, text),
    phase === "done" && !text.trim() && h("p", { class: "note" }, "The answer is empty."),
    error && h("p", { class: "bad" }, error),
  );
}

function draw() {
  render($("answers"), [...answers].map(card));
  const isRunning = [...answers.values()].some(isOpen);
  if (!isRunning && document.activeElement === $("stop")) $("ask").focus({ preventScroll: true });
  $("stop").disabled = !isRunning;
}

function take({ model, chunk, error }) {
  const [answer, choice] = [answers.get(model), chunk?.choices[0]];
  if (error) Object.assign(answer, { phase: "failed", error: error.message });
  if (!choice) return;
  answer.thought += choice.delta.reasoning ?? "";
  answer.text += choice.delta.content ?? "";
  answer.phase = !choice.finish_reason ? "streaming" : choice.finish_reason === "length" ? "cut" : "done";
}

function endOpenAnswers(phase, error) {
  for (const answer of answers.values()) if (isOpen(answer)) Object.assign(answer, { phase, error });
  draw();
}

function objection(models) {
  if (!models.length) return "Tick at least one model.";
  if (models.length > MOST_MODELS) return `Tick at most ${MOST_MODELS} models; ${models.length} are ticked.`;
  if (!$("prompt").value.trim()) return "Write a prompt first.";
  return $("max-tokens").validity.valid ? null : `The token limit must be a whole number from 1 to ${$("max-tokens").max}.`;
}

async function ask() {
  const models = tickedNames();
  const reason = objection(models);
  render($("ask-note"), reason);
  if (reason) return;
  const signal = request.start();
  const messages = [{ role: "user", content: $("prompt").value }];
  const json = { models, messages, temperature: 0, max_tokens: $("max-tokens").valueAsNumber || undefined };
  answers = new Map(models.map((model) => [model, { phase: "waiting", thought: "", text: "" }]));
  draw();
  let cause = "The connection closed before the answer ended.";
  try {
    for await (const batch of events("v1/compare", { method: "POST", json, signal })) {
      if (signal.aborted) return;
      batch.forEach(take);
      draw();
    }
  } catch (error) {
    cause = error.message;
  }
  if (!signal.aborted) endOpenAnswers("failed", cause);
}

function stop() {
  request.abort();
  endOpenAnswers("stopped");
}

$("ask").onclick = ask;
$("stop").onclick = stop;
$("prompt").onkeydown = ({ key, ctrlKey, metaKey }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) ask();
};
onReset(() => {
  answers = new Map();
  stop();
});
