// The list of the models that can chat, and the notice that one is loading.
import { call } from "./api.js";
import { $ } from "./dom.js";
import { loadModel, saveModel } from "./store.js";

let models = []; // all of the server's; the first is its default
let awaited = null; // the model whose first token is awaited

// The default is left out, so that a request also suits a server that has just come back with another model.
export const chosenModel = () => ($("model").value !== models[0]?.id && $("model").value) || undefined;

export const canSee = () => models.some(({ id, abilities }) => id === $("model").value && abilities.includes("vision"));

export async function showModels() {
  ({ data: models } = await (await call("v1/models", { signal: AbortSignal.timeout(5000) })).json());
  const chatty = models.filter(({ abilities }) => abilities.includes("chat"));
  // If none can chat, asking one tells the user why.
  const offered = (chatty.length ? chatty : models).map(({ id }) => id);
  if (JSON.stringify(offered) !== JSON.stringify([...$("model").options].map(({ value }) => value))) {
    $("model").replaceChildren(...offered.map((id) => new Option(id, id, false, id === loadModel())));
  }
  $("attach").hidden = !canSee();
  showLoading();
}

export function awaitModel(waiting) {
  awaited = waiting ? $("model").value : null;
  showLoading();
}

function showLoading() {
  const loading = models.some(({ id, loaded }) => id === awaited && !loaded);
  const text = loading ? `Loading ${awaited}…` : "";
  if ($("loading").textContent !== text) $("loading").textContent = text; // or a screen reader would say it again
  $("loading").hidden = !loading;
}

$("model").onchange = () => (saveModel($("model").value), ($("attach").hidden = !canSee()));
