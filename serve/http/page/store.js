// What the page keeps in the browser. Each chat has a key of its own, so tabs do not overwrite each other's.
//
// A chat is { id, updated, turns }, and a turn is { system, question, answer, reasoning, model, timings, note }.
import { $ } from "./dom.js";

const VERSION = 1;
const PREFIX = `ringmill.v${VERSION}.`;
const CHAT = `${PREFIX}chat.`;

// A browser may refuse all storage, or run out of it. The page then works on without.
function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

const parsed = (key) => attempt(() => JSON.parse(localStorage.getItem(key)));
const isTurn = (turn) => typeof turn?.question === "string" && typeof turn.answer === "string";

export const newChat = () => ({ id: crypto.getRandomValues(new Uint32Array(2)).join("-"), updated: 0, turns: [] });

export function loadChat(id) {
  const chat = parsed(CHAT + id);
  return Array.isArray(chat?.turns) && chat.turns.length && chat.turns.every(isTurn) ? chat : null;
}

export function loadChats() {
  const keys = (attempt(() => Object.keys(localStorage)) ?? []).filter((key) => key.startsWith(CHAT));
  return keys.map((key) => loadChat(key.slice(CHAT.length))).filter(Boolean);
}

export function saveChat(chat) {
  if (!chat.turns.length) return deleteChat(chat);
  $("unsaved").hidden = attempt(() => localStorage.setItem(CHAT + chat.id, JSON.stringify(chat))) !== null;
}

export const deleteChat = (chat) => attempt(() => localStorage.removeItem(CHAT + chat.id));

export function onChatChangedElsewhere(listener) {
  addEventListener("storage", ({ key }) => key?.startsWith(CHAT) && listener(key.slice(CHAT.length)));
}

export const loadSettings = () => parsed(`${PREFIX}settings`) ?? {};
export const saveSettings = (settings) => attempt(() => localStorage.setItem(`${PREFIX}settings`, JSON.stringify(settings)));

// These last for the tab, through reloads.
export const recall = (name) => attempt(() => sessionStorage.getItem(PREFIX + name));
export const remember = (name, value) => attempt(() => sessionStorage.setItem(PREFIX + name, value));

export function messagesOf(turns, system) {
  const messages = turns.flatMap(({ question, answer }) => [{ role: "user", content: question }, { role: "assistant", content: answer }]);
  return system?.trim() ? [{ role: "system", content: system }, ...messages] : messages;
}

export function exportChats(chats) {
  const exported = chats.map((chat) => ({ ...chat, messages: messagesOf(chat.turns, chat.turns.at(-1).system) }));
  const file = new Blob([JSON.stringify({ format_version: VERSION, chats: exported }, null, 2)], { type: "application/json" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "ringmill-chats.json" });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
