// What the page keeps in the browser. Each chat has a key of its own, so tabs do not overwrite each other's.
//
// A chat is { id, updated, turns }, and a turn is { system, question, answer, reasoning, model, timings, note }.
// versions.js adds two more fields to a turn that has been retried or edited. A turn may have `pictures`, the ids
// of pictures.js. Such a chat is of version 2, so that an older page, which would leave them out, does not open it.
import { $ } from "./dom.js";
import { picturesOf, removePicturesUnless, storePictures } from "./pictures.js";

const PREFIX = "ringmill.v1.";
const CHATS = ["ringmill.v2.chat.", `${PREFIX}chat.`];
const DRAFTS = { text: `${PREFIX}draft.`, pictures: "ringmill.v2.draft." };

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
const idIn = (key) => key.slice(CHATS[0].length);
const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export const newChat = () => ({ id: newId(), updated: 0, turns: [] });

export function loadChat(id) {
  const chat = unsaved.get(id) ?? parsed(CHATS[0] + id) ?? parsed(CHATS[1] + id);
  return Array.isArray(chat?.turns) && chat.turns.length && chat.turns.every(isTurn) ? chat : null;
}

export function loadChats() {
  const ids = new Set([...CHATS.flatMap(keysUnder).map(idIn), ...unsaved.keys()]);
  return [...ids].map(loadChat).filter(Boolean);
}

export function saveChat(chat) {
  const pictures = picturesOf(chat.turns);
  const [own, other] = pictures.length ? CHATS : [...CHATS].reverse();
  const write = () => (localStorage.setItem(own + chat.id, JSON.stringify(chat)), localStorage.removeItem(other + chat.id));
  if (attempt(write) === null) unsaved.set(chat.id, chat);
  else unsaved.delete(chat.id);
  $("unsaved").hidden = !unsaved.size;
  storePictures(pictures).then((stored) => {
    if (stored || !loadChat(chat.id)) return;
    unsaved.set(chat.id, loadChat(chat.id));
    $("unsaved").hidden = false;
  });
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
  for (const prefix of CHATS) attempt(() => localStorage.removeItem(prefix + id));
  unsaved.delete(id);
  for (const waiting of [...unsaved.values()]) saveChat(waiting);
  $("unsaved").hidden = !unsaved.size;
}

export const countUnsaved = () => unsaved.size;

// Text or pictures that were never sent wait here from the closing of one tab to the opening of the next.
export const leaveDraft = (kind, text) => text.trim() && attempt(() => localStorage.setItem(DRAFTS[kind] + newId(), text));

export function takeDrafts(kind) {
  return keysUnder(DRAFTS[kind]).map((key) => {
    const text = localStorage.getItem(key);
    localStorage.removeItem(key);
    return text;
  });
}

// It reads the stored text, so it also spares the pictures of a newer page's chats.
export function removeUnusedPictures(unsent) {
  const texts = () => [...keysUnder("ringmill.").map((key) => localStorage.getItem(key)), ...unsent];
  removePicturesUnless((id) => texts().some((text) => text.includes(id)));
}

export function onChatChangedElsewhere(listener) {
  addEventListener("storage", ({ key }) => CHATS.some((prefix) => key?.startsWith(prefix)) && listener(idIn(key)));
}

export const loadSettings = () => parsed(`${PREFIX}settings`) ?? {};
export const saveSettings = (settings) => attempt(() => localStorage.setItem(`${PREFIX}settings`, JSON.stringify(settings)));

// A tab keeps its own model, and a new tab starts with the one that was chosen last.
export const loadModel = () => recall("model") ?? parsed(`${PREFIX}model`);
export const saveModel = (name) => (remember("model", name), attempt(() => localStorage.setItem(`${PREFIX}model`, JSON.stringify(name))));

// These last for the tab, through reloads.
export const recall = (name) => attempt(() => sessionStorage.getItem(PREFIX + name));
export const remember = (name, value) => attempt(() => sessionStorage.setItem(PREFIX + name, value));

// `urls` has the turns' pictures, by their ids.
export function messagesOf(turns, system, urls) {
  function asked({ question, pictures = [] }) {
    const parts = pictures.filter((id) => urls[id]).map((id) => ({ type: "image_url", image_url: { url: urls[id] } }));
    return parts.length ? [...parts, { type: "text", text: question }] : question;
  }
  const messages = turns.flatMap((turn) => [{ role: "user", content: asked(turn) }, { role: "assistant", content: turn.answer }]);
  return system?.trim() ? [{ role: "system", content: system }, ...messages] : messages;
}
