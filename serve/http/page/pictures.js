// The pictures of chats, as data: URLs by their ids. They are in IndexedDB, since a few would fill localStorage.
import { element } from "./dom.js";

const SPARED_MS = 24 * 3600 * 1000; // another tab may be about to send a picture that no chat has yet
const held = new Map(); // those that this tab has added or read

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("ringmill.v2.pictures");
  request.onupgradeneeded = () => request.result.createObjectStore("pictures");
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
}).catch(() => null);

// The result of the request that `action` makes, once it is safely stored. Null if the browser refuses.
async function inStore(mode, action) {
  const opened = await database;
  return new Promise((resolve) => {
    const transaction = opened.transaction("pictures", mode);
    const request = action(transaction.objectStore("pictures"));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => resolve(null);
  }).catch(() => null);
}

export function holdPicture(url, id = `${Date.now()}-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`) {
  held.set(id, url);
  return id;
}

// Whether all that this tab holds of them are now stored.
export async function storePictures(ids) {
  const store = async (id) => (await inStore("readonly", (all) => all.count(id))) || inStore("readwrite", (all) => all.put(held.get(id), id));
  return (await Promise.all(ids.filter((id) => held.has(id)).map(store))).every(Boolean);
}

// An object with each id's URL, or null for one that the browser has lost.
export async function readPictures(ids) {
  for (const id of ids.filter((id) => !held.has(id))) {
    const url = await inStore("readonly", (all) => all.get(id));
    if (url) held.set(id, url);
  }
  return Object.fromEntries(ids.map((id) => [id, held.get(id) ?? null]));
}

export async function removePicturesUnless(isUsed) {
  for (const id of (await inStore("readonly", (all) => all.getAllKeys())) ?? []) {
    if (!(Date.now() - parseInt(id) < SPARED_MS) && !isUsed(id)) await inStore("readwrite", (all) => all.delete(id));
  }
}

// Those of every version too.
export const picturesOf = (turns) => turns.flatMap(({ pictures = [], others = [] }) => [...pictures, ...others.flatMap(picturesOf)]);

export function thumbnail(id, index) {
  const image = Object.assign(element("img", ""), { alt: `Picture ${index + 1}` });
  readPictures([id]).then(({ [id]: url }) => Object.assign(image, url ? { src: url } : { alt: `${image.alt} is lost` }));
  return image;
}
