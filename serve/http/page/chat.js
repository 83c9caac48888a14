// The conversation and the server's figures. Whatever comes from the server is set as textContent, never as HTML.
import { call, readMetrics, setKey, streamChat } from "./api.js";

const PARTS = ["device", "dispatch", "readback", "host", "draft", "other"];
const HISTORY_SECONDS = 60;
const $ = (id) => document.getElementById(id);

let messages = [];
let running = null; // the AbortController of the answer in progress

function element(tag, className, textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}

function drawSplit(split, timings, note = "") {
  const rates = [];
  if (timings?.e2e_ms) {
    rates.push(`${timings.e2e_tsu.toFixed(1)} t/s/u end to end`, `${timings.device_tsu.toFixed(1)} on the device`);
    const shown = PARTS.filter((part) => part !== "draft" || timings.draft_ms);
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
  if (timings?.ttft_ms) rates.push(`first token ${timings.ttft_ms.toFixed(0)} ms`);
  if (timings?.draft_tokens) rates.push(`${Math.round(100 * timings.draft_acceptance)}% of drafts accepted`);
  if (note) rates.push(note);
  split.querySelector(".rates").textContent = rates.join(" · ");
  split.hidden = rates.length === 0;
}

// Keeps the end of the conversation in view, unless the reader has scrolled away from it.
function following(change) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function setRunning(controller) {
  const onButton = [$("send"), $("stop")].includes(document.activeElement);
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
  if (onButton) $("message").focus();
}

function explain(error) {
  if (error instanceof TypeError) return "The server cannot be reached.";
  return error.code === "context_length_exceeded" ? `${error.message}. New chat starts afresh.` : error.message;
}

async function ask(content) {
  const conversation = messages;
  const card = $("answer").content.firstElementChild.cloneNode(true);
  const [text, problem, split] = card.children;
  const reasoning = element("p", "reasoning");
  card.ariaBusy = "true";
  $("log").append(element("p", "question", content), card);
  $("log").scrollTop = $("log").scrollHeight;
  setRunning(new AbortController());

  let timings = null;
  let note = "";
  try {
    for await (const event of streamChat([...conversation, { role: "user", content }], running.signal)) {
      timings = event.timings ?? timings;
      if (event.choices[0]?.finish_reason === "length") note = "cut at the token limit";
      following(() => {
        const thought = event.choices[0]?.delta.reasoning;
        if (thought) card.prepend(reasoning), reasoning.append(thought);
        text.append(event.choices[0]?.delta.content ?? "");
        drawSplit(split, timings);
      });
    }
  } catch (error) {
    if (error.name === "AbortError") note = "stopped";
    else following(() => Object.assign(problem, { hidden: false, textContent: explain(error) }));
    if (error.status === 401) $("unlock").showModal();
  }
  if (text.textContent) conversation.push({ role: "user", content }, { role: "assistant", content: text.textContent });
  else if (!problem.hidden) $("message").value ||= content; // so that it can be sent again
  following(() => drawSplit(split, timings, note));
  card.ariaBusy = "false";
  setRunning(null);
}

async function showModel() {
  $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
}

async function watchServer() {
  const rates = Array(HISTORY_SECONDS).fill(0);
  for (let before = null; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    const now = $("model").textContent && !document.hidden && (await readMetrics().catch(() => null));
    if (!now) {
      before = null;
      for (const figure of document.querySelectorAll("dd")) figure.textContent = "–";
      continue;
    }
    now.time = performance.now() / 1000;
    if (before) rates.push(Math.max(now.generation_tokens_total - before.generation_tokens_total, 0) / (now.time - before.time));
    rates.splice(0, rates.length - HISTORY_SECONDS);
    before = now;
    const most = Math.max(...rates, 1);
    $("throughput").textContent = rates.at(-1).toFixed(1);
    $("running").textContent = now.num_requests_running;
    $("queued").textContent = now.num_requests_waiting;
    $("kv").textContent = `${(100 * now.kv_cache_usage_perc).toFixed(1)}%`;
    const points = rates.map((rate, i) => `${i},${20 - (20 * rate) / most}`);
    $("history").setAttribute("points", points.join(" "));
  }
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("message").value.trim();
  if (running || !content) return;
  $("message").value = "";
  ask(content);
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
// Stop takes Send's place, and must not get the second half of a double click.
$("stop").addEventListener("click", (event) => event.detail < 2 && running?.abort());
$("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren($("empty"));
  $("message").focus();
});
$("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  try {
    await showModel();
    $("unlock").close();
    $("message").focus();
  } catch (error) {
    $("key-problem").textContent = error.status === 401 ? "That is not the key." : error.message;
  }
});

await showModel().catch((error) => error.status === 401 && $("unlock").showModal());
watchServer();
