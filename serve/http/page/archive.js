// Chats as a file, for export and import.
import { holdPicture, picturesOf, readPictures } from "./pictures.js";
import { messagesOf, newChat } from "./store.js";

const FORMAT_VERSION = 2; // which adds pictures. A file with none is of version 1, so older pages can read it

export async function exportChats(chats) {
  const ids = chats.flatMap(({ turns }) => picturesOf(turns));
  const pictures = await readPictures(ids);
  const exported = chats.map((chat) => ({ ...chat, messages: messagesOf(chat.turns, chat.turns.at(-1).system, pictures) }));
  const whole = ids.length ? { format_version: FORMAT_VERSION, chats: exported, pictures } : { format_version: 1, chats: exported };
  const file = new Blob([JSON.stringify(whole, null, 2)], { type: "application/json" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "ringmill-chats.json" });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// Every chat in the file, or an error that says what is wrong with it.
export async function readChats(file) {
  const exported = parse(await file.arrayBuffer());
  const version = exported?.format_version;
  check(version !== undefined, "it has no format_version, so it is not an export of this page");
  const newer = version > FORMAT_VERSION ? ". Import it with a newer ringmill" : "";
  check([1, FORMAT_VERSION].includes(version), `its format_version is ${JSON.stringify(version)}, and this page reads 1 and ${FORMAT_VERSION}${newer}`);
  check(Array.isArray(exported.chats), 'it has no list of "chats"');
  const chats = exported.chats.map((chat, index) => {
    checkTurns(chat?.turns, `chat ${index + 1}`, exported.pictures);
    const { id, updated, turns } = chat;
    return { id: typeof id === "string" ? id : newChat().id, updated: Number.isFinite(updated) ? updated : file.lastModified, turns };
  });
  const known = await readPictures(chats.flatMap(({ turns }) => picturesOf(turns)));
  for (const [id, url] of Object.entries(known)) if (!url && exported.pictures[id]) holdPicture(exported.pictures[id], id);
  return chats;
}

function parse(bytes) {
  try {
    return JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
  } catch (error) {
    throw new Error(error instanceof SyntaxError ? `it is not JSON, or not all of it (${error.message})` : "it is not text in UTF-8");
  }
}

function check(holds, problem) {
  if (!holds) throw new Error(problem);
}

function checkTurns(turns, owner, urls) {
  check(Array.isArray(turns) && turns.length, `${owner} has no "turns"`);
  turns.forEach((turn, index) => {
    const where = `turn ${index + 1} of ${owner}`;
    for (const name of ["question", "answer"]) check(typeof turn?.[name] === "string", `${where} has no text in "${name}"`);
    for (const name of ["system", "reasoning", "model", "note"]) check(typeof (turn[name] ?? "") === "string", `"${name}" in ${where} is not text`);
    const { others = [], place = 0, pictures = [] } = turn;
    const isHere = (id) => typeof id === "string" && (urls?.[id] === null || urls?.[id]?.startsWith?.("data:image/"));
    check(Array.isArray(pictures) && pictures.every(isHere), `"pictures" in ${where} is not a list of this file's pictures`);
    check(Array.isArray(others), `"others" in ${where} is not a list`);
    check(Number.isInteger(place) && place >= 0 && place <= others.length, `"place" in ${where} is not from 0 to ${others.length}`);
    for (const other of others) checkTurns(other, `another version of ${where}`, urls);
  });
}
