// The dialog that lists, opens, exports and deletes chats.
import { $, button, element } from "./dom.js";
import { deleteChat, exportChats, loadChats, saveChat } from "./store.js";

// `current()` is the chat on show, `open(chat)` shows another, and `leave()` starts a new one.
export function setUpChatList({ current, open, leave }) {
  const deleted = [];

  function all() {
    const others = loadChats().filter((chat) => chat.id !== current().id);
    return [current(), ...others].filter((chat) => chat.turns.length).sort((a, b) => b.updated - a.updated);
  }

  function row(chat) {
    const title = chat.turns[0].question.slice(0, 100);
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

  $("open-chats").onclick = () => (draw(), $("chats").showModal());
  $("export-all").onclick = () => exportChats(all());
  $("undo").onclick = () => (saveChat(deleted.pop()), draw(), $("chat-list").querySelector("button")?.focus());
}
