// Keeps the server's names and figures current, and asks for its key.
import { readMetrics, setKey } from "./api.js";
import { $ } from "./dom.js";
import { showModels } from "./models.js";

const HISTORY_SECONDS = 60;

let rates = Array(HISTORY_SECONDS).fill(0);
let before = null; // the last reading
let started = null; // of the process whose figures are shown
let locked = false;

export function askForKey() {
  locked = true;
  if ($("unlock").open) return;
  $("key-problem").textContent = "";
  $("unlock").showModal();
}

export function noteAccess() {
  locked = false;
}

export function resetFigures() {
  rates.fill(0);
  before = null;
  for (const figure of document.querySelectorAll("dd")) figure.textContent = "–";
  $("history").setAttribute("points", "");
}

const sum = (values = []) => values.reduce((total, value) => total + value, 0);

function showFigures(metrics) {
  const now = { time: performance.now() / 1000, tokens: sum(metrics.generation_tokens_total) };
  if (before) rates = [...rates.slice(1), Math.max(now.tokens - before.tokens, 0) / (now.time - before.time)];
  $("throughput").textContent = before ? rates.at(-1).toFixed(1) : "–";
  $("running").textContent = sum(metrics.num_requests_running);
  $("queued").textContent = sum(metrics.num_requests_waiting);
  $("kv").textContent = `${(100 * Math.max(...metrics.kv_cache_usage_perc)).toFixed(1)}%`; // the fullest
  const most = Math.max(...rates, 1);
  $("history").setAttribute("points", rates.map((rate, i) => `${i},${20 - (20 * rate) / most}`).join(" "));
  before = now;
}

async function poll() {
  try {
    const now = await readMetrics();
    if (now.process !== started) resetFigures();
    started = now.process;
    showFigures(now);
    await showModels();
    $("offline").hidden = true;
  } catch (error) {
    resetFigures();
    started = null;
    $("offline").hidden = error.status === 401;
    if (error.status === 401) askForKey();
  }
}

export async function watchServer() {
  for (; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    if (document.hidden || locked) before = null;
    else await poll();
  }
}

$("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  try {
    await showModels();
    noteAccess();
    $("unlock").close();
    $("message").focus();
  } catch (error) {
    $("key-problem").textContent = error.status === 401 ? "That is not the key." : error.message;
  }
});
