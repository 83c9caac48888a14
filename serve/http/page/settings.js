// The settings dialog. An empty field leaves the choice to the server.
import { $ } from "./dom.js";
import { loadSettings, saveSettings } from "./store.js";

const form = $("settings").querySelector("form");
const typed = () => Object.fromEntries(new FormData(form));

export function settings() {
  const { system, ...numbers } = typed();
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  return { system, sampling: Object.fromEntries(given.map(([name, value]) => [name, Number(value)])) };
}

function showStored() {
  const stored = loadSettings();
  for (const name of Object.keys(typed())) form.elements[name].value = stored[name] ?? "";
}

showStored();
addEventListener("storage", showStored); // from another tab
form.addEventListener("input", () => saveSettings(typed()));
$("open-settings").onclick = () => $("settings").showModal();
