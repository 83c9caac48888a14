// What the page keeps in the browser. Each chat has a key of its own, so tabs do not overwrite each other's.
//
// A chat is { id, updated, turns }, and a turn is { system, question, answer, reasoning, model, timings, note }.
// versions.js adds two more fields to a turn that has been retried or edited.
import { $ } from "./dom.js";

const PREFIX = "ringmill.v1.";
const CHAT = `${PREFIX}chat.`;
const DRAFT = `${PREFIX}draft.`;

const unsaved = new Map(); // chats that the browser has no room for, by id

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

const keysUnder = (prefix) => (attempt(() => Object.keys(localStorage)) ?? []).filter((key) => key.startsWith(prefix));
const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export const newChat = () => ({ id: newId(), updated: 0, turns: [] });

export function loadChat(id) {
  const chat = unsaved.get(id) ?? parsed(CHAT + id);
  return Array.isArray(chat?.turns) && chat.turns.length && chat.turns.every(isTurn) ? chat : null;
}

export function loadChats() {
  const ids = new Set([...keysUnder(CHAT).map((key) => key.slice(CHAT.length)), ...unsaved.keys()]);
  return [...ids].map(loadChat).filter(Boolean);
}

export function saveChat(chat) {
  if (attempt(() => localStorage.setItem(CHAT + chat.id, JSON.stringify(chat))) === null) unsaved.set(chat.id, chat);
  else unsaved.delete(chat.id);
  $("unsaved").hidden = !unsaved.size;
}

// Never overwrites: a chat that differs from the one with its id gets another id. Returns those that were not here yet.
export function addChats(chats) {
  const content = ({ updated, turns }) => JSON.stringify([updated, turns]);
  const known = new Set(loadChats().map(content));
  const added = chats.filter((chat) => chat.turns.length && !known.has(content(chat)));
  for (const chat of added) saveChat(loadChat(chat.id) ? { ...chat, id: newId() } : chat);
  return added;
}

export function deleteChat({ id }) {
  attempt(() => localStorage.removeItem(CHAT + id));
  unsaved.delete(id);
  for (const waiting of [...unsaved.values()]) saveChat(waiting);
  $("unsaved").hidden = !unsaved.size;
}

export const countUnsaved = () => unsaved.size;

// Text that was never sent waits here from the closing of one tab to the opening of the next.
export const leaveDraft = (text) => text.trim() && attempt(() => localStorage.setItem(DRAFT + newId(), text));

export function takeDrafts() {
  return keysUnder(DRAFT).map((key) => {
    const text = localStorage.getItem(key);
    localStorage.removeItem(key);
    return text;
  });
}

export function onChatChangedElsewhere(listener) {
  addEventListener("storage", ({ key }) => key?.startsWith(CHAT) && listener(key.slice(CHAT.length)));
}

export const loadSettings = () => parsed(`${PREFIX}settings`) ?? {};
export const saveSettings = (settings) => attempt(() => localStorage.setItem(`${PREFIX}settings`, JSON.stringify(settings)));

// A tab keeps its own model, and a new tab starts with the one that was chosen last.
export const loadModel = () => recall("model") ?? parsed(`${PREFIX}model`);
export const saveModel = (name) => (remember("model", name), attempt(() => localStorage.setItem(`${PREFIX}model`, JSON.stringify(name))));

// These last for the tab, through reloads.
export const recall = (name) => attempt(() => sessionStorage.getItem(PREFIX + name));
export const remember = (name, value) => attempt(() => sessionStorage.setItem(PREFIX + name, value));

export function messagesOf(turns, system) {
  const messages = turns.flatMap(({ question, answer }) => [{ role: "user", content: question }, { role: "assistant", content: answer }]);
  return system?.trim() ? [{ role: "system", content: system }, ...messages] : messages;
}
