// The dialog that lists, opens, imports, exports and deletes chats.
import { exportChats, readChats } from "./archive.js";
import { $, button, element } from "./dom.js";
import { picturesOf, readPictures } from "./pictures.js";
import { addChats, countUnsaved, deleteChat, loadChats } from "./store.js";

const counted = (count) => `${count} chat${count === 1 ? "" : "s"}`;

// `current()` is the chat on show, `open(chat)` shows another, and `leave()` starts a new one.
export function setUpChatList({ current, open, leave }) {
  const deleted = [];

  function all() {
    const others = loadChats().filter((chat) => chat.id !== current().id);
    return [current(), ...others].filter((chat) => chat.turns.length).sort((a, b) => b.updated - a.updated);
  }

  function row(chat) {
    const title = chat.turns[0].question.slice(0, 100) || "A picture";
    const name = button(title, () => ($("chats").close(), open(chat)), "title");
    name.append(element("small", "", new Date(chat.updated).toLocaleString([], { dateStyle: "short", timeStyle: "short" })));
    name.ariaCurrent = String(chat.id === current().id);
    const actions = [button("Export", () => exportChats([chat])), button("Delete", (event) => event.detail < 2 && remove(chat))];
    for (const action of actions) action.ariaLabel = `${action.textContent} ${title}`;
    const item = element("li", "row");
    item.append(name, ...actions);
    return item;
  }

  function remove(chat) {
    if (chat.id === current().id) leave();
    readPictures(picturesOf(chat.turns)); // for Undo, since the next tab to open removes them
    deleteChat(chat);
    deleted.push(chat);
    draw();
    $("undo").focus();
  }

  function draw() {
    const chats = all();
    $("chat-list").replaceChildren(...(chats.length ? chats.map(row) : [element("li", "none", "None yet.")]));
    $("export-all").hidden = !chats.length;
    $("undo").hidden = !deleted.length;
  }

  function report(text, failed = false) {
    Object.assign($("import-result"), { textContent: text, className: failed ? "failed" : "" });
  }

  async function importFile(file) {
    try {
      const chats = await readChats(file);
      const added = addChats(chats).length;
      const skipped = added < chats.length ? ` Skipped ${counted(chats.length - added)} that this browser already has.` : "";
      const full = countUnsaved() ? ` There is no room to keep ${counted(countUnsaved())} once this tab closes. Delete others, or keep the file.` : "";
      report(`Imported ${counted(added)}.${skipped}${full}`, Boolean(full));
    } catch (error) {
      report(`Nothing was imported from ${file.name}: ${error.message}.`, true);
    }
    draw();
  }

  $("open-chats").onclick = () => (report(""), draw(), $("chats").showModal());
  $("export-all").onclick = () => exportChats(all());
  $("import").onclick = () => $("import-file").click();
  $("import-file").onchange = async ({ target }) => {
    if (target.files.length) await importFile(target.files[0]);
    target.value = ""; // so that the same file can be chosen again
  };
  $("undo").onclick = () => (addChats([deleted.pop()]), draw(), $("chat-list").querySelector("button")?.focus());
}
