// Keeps the server's names and figures current, and asks for its key.
import { call, readMetrics, setKey } from "./api.js";
import { $ } from "./dom.js";
import { recall, remember } from "./store.js";

const HISTORY_SECONDS = 60;

let rates = Array(HISTORY_SECONDS).fill(0);
let before = null; // the last reading
let started = null; // of the process whose names are shown
let locked = false;

// The first name is left out, so that a request also suits a server that has just come back with another model.
export const chosenModel = () => ($("model").selectedIndex > 0 ? $("model").value : undefined);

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

async function showModels() {
  const { data } = await (await call("v1/models")).json();
  $("model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === recall("model"))));
}

function showFigures(now) {
  now.time = performance.now() / 1000;
  if (before) rates = [...rates.slice(1), Math.max(now.generation_tokens_total - before.generation_tokens_total, 0) / (now.time - before.time)];
  $("throughput").textContent = before ? rates.at(-1).toFixed(1) : "–";
  $("running").textContent = now.num_requests_running;
  $("queued").textContent = now.num_requests_waiting;
  $("kv").textContent = `${(100 * now.kv_cache_usage_perc).toFixed(1)}%`;
  const most = Math.max(...rates, 1);
  $("history").setAttribute("points", rates.map((rate, i) => `${i},${20 - (20 * rate) / most}`).join(" "));
  before = now;
}

async function poll() {
  try {
    const now = await readMetrics();
    if (now.process !== started) {
      resetFigures();
      await showModels();
      started = now.process;
    }
    showFigures(now);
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

$("model").onchange = () => remember("model", $("model").value);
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
