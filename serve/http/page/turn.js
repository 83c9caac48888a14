// Draws one question, its answer and the answer's time split.
import { element, fromTemplate } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { thumbnail } from "./pictures.js";

const PARTS = ["device", "dispatch", "readback", "host", "draft", "disk", "wait", "other"];
const ONLY_IF_USED = ["draft", "disk", "wait"];

// `choose(place, selector)` shows another version of the turn, and gives the focus back to that button.
export function turnView(turn, choose) {
  const view = fromTemplate("turn");
  view.querySelector(".pictures").append(...(turn.pictures ?? []).map(thumbnail));
  view.querySelector(".question").textContent = turn.question;
  view.querySelector(".answer").ariaBusy = "false";
  drawVersions(view.querySelector(".versions"), turn, choose);
  drawAnswer(view, turn);
  return view;
}

function drawVersions(row, { others = [], place = 0 }, choose) {
  if (!others.length) return row.remove();
  const count = others.length + 1;
  row.querySelector("span").textContent = `version ${place + 1} of ${count}`;
  row.querySelector(".previous").onclick = () => choose((place + count - 1) % count, ".previous");
  row.querySelector(".next").onclick = () => choose((place + 1) % count, ".next");
}

export function drawAnswer(view, turn) {
  view.querySelector(".reasoning").hidden = !turn.reasoning;
  view.querySelector(".reasoning p").textContent = turn.reasoning;
  // Blocks that are complete stay as they are, so that they can be selected and copied while the rest streams.
  const text = view.querySelector(".text");
  const blocks = [...renderMarkdown(turn.answer).children];
  const changed = blocks.findIndex((block, index) => !block.isEqualNode(text.children[index] ?? null));
  const kept = changed < 0 ? blocks.length : changed;
  while (text.children.length > kept) text.lastElementChild.remove();
  text.append(...blocks.slice(kept));
  drawSplit(view.querySelector(".split"), turn);
}

function drawSplit(split, { timings: given, note, model }) {
  // An imported chat may lack a figure, or have something else in its place.
  const timings = new Proxy({}, { get: (_, name) => (Number.isFinite(given?.[name]) ? given[name] : 0) });
  const rates = [];
  if (timings.e2e_ms) {
    rates.push(`${timings.e2e_tsu.toFixed(1)} t/s/u end to end`, `${timings.device_tsu.toFixed(1)} on the device`);
    const shown = PARTS.filter((part) => !ONLY_IF_USED.includes(part) || timings[`${part}_ms`]);
    const times = shown.map((part) => [part, Math.max(timings[`${part}_ms`], 0)]);
    split.querySelector(".parts").replaceChildren(...times.map(([part, ms]) => element("li", part, `${part} ${ms.toFixed(2)} ms`)));
    split.querySelector(".bar").replaceChildren(
      ...times.map(([part, ms]) => {
        const span = element("span", part);
        span.style.width = `${(100 * ms) / timings.e2e_ms}%`;
        return span;
      }),
    );
  }
  const load = timings.load_ms ? `, ${timings.load_ms.toFixed(0)} of them for the model to load` : "";
  if (timings.ttft_ms) rates.push(`first token ${timings.ttft_ms.toFixed(0)} ms${load}`);
  if (timings.picture_ms) rates.push(`pictures ${timings.picture_ms.toFixed(0)} ms`);
  if (timings.draft_tokens) rates.push(`${Math.round(100 * timings.draft_acceptance)}% of drafts accepted`);
  split.querySelector(".rates").textContent = [...rates, note, model].filter(Boolean).join(" · ");
  split.hidden = !split.querySelector(".rates").textContent;
}
