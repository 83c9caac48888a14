// The conversation: asking, stopping, retrying and editing. Nothing typed is lost when an answer does not come.
import { streamChat } from "./api.js";
import { setUpChatList } from "./chat-list.js";
import { $, button, copyButton, element, fromTemplate, submitOnEnter } from "./dom.js";
import { askForKey, chosenModel, noteAccess, resetFigures, watchServer } from "./server.js";
import { settings } from "./settings.js";
import { loadChat, messagesOf, newChat, onChatChangedElsewhere, recall, remember, saveChat } from "./store.js";
import { drawAnswer, turnView } from "./turn.js";

const DRAW_MS = 50;
const empty = $("empty");
const actions = element("div", "row actions");

let chat = null;
let running = null; // the answer in progress: { turn, replaced, view, controller, drawing }

// Keeps the end of the conversation in view, unless the reader has scrolled away from it.
function following(change) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function show(shown) {
  chat = shown;
  remember("chat", chat.id);
  $("log").replaceChildren(empty, ...chat.turns.map(turnView), ...(chat.turns.length ? [actions] : []));
  $("log").scrollTop = $("log").scrollHeight;
}

function open(other) {
  stop();
  show(other);
  $("message").focus();
}

function startNewChat() {
  open(newChat());
  resetFigures();
}

function setRunning(answer) {
  const onButton = [$("send"), $("stop")].includes(document.activeElement);
  running = answer;
  $("send").hidden = Boolean(answer);
  $("stop").hidden = !answer;
  if (onButton) $("message").focus();
}

// With `again`, the new turn takes the last one's place.
async function ask(question, again = false) {
  const { system, sampling } = settings();
  const replaced = again ? chat.turns.pop() : null;
  const turn = { system, question, answer: "", reasoning: "", model: "", timings: null, note: "" };
  chat.turns.push(turn);
  for (const stale of $("log").querySelectorAll(".problem, .actions, .editor")) stale.remove();
  if (again) $("log").lastElementChild.remove();
  const own = { turn, replaced, view: turnView(turn), controller: new AbortController(), drawing: 0 };
  own.view.querySelector(".answer").ariaBusy = "true";
  $("log").append(own.view);
  $("log").scrollTop = $("log").scrollHeight;
  setRunning(own);
  $("message").focus();
  try {
    const body = { model: chosenModel(), messages: messagesOf(chat.turns, system).slice(0, -1), ...sampling };
    for await (const event of streamChat(body, own.controller.signal)) {
      if (running !== own) return;
      noteAccess();
      const [choice] = event.choices;
      turn.answer += choice?.delta.content ?? "";
      turn.reasoning += choice?.delta.reasoning ?? "";
      Object.assign(turn, { model: event.model, timings: event.timings ?? turn.timings });
      if (choice?.finish_reason === "length") turn.note = "cut at the token limit";
      own.drawing ||= setTimeout(() => ((own.drawing = 0), following(() => drawAnswer(own.view, turn))), DRAW_MS);
    }
    if (running === own) finish();
  } catch (error) {
    if (running !== own) return;
    finish("cut off");
    const problem = Object.assign(element("p", "problem", explain(error)), { role: "alert" });
    following(() => $("log").append(problem));
    if (error.status === 401) askForKey();
  }
}

// `interruption` says why the answer is not whole. If nothing came at all, the turn is taken back.
function finish(interruption) {
  const { turn, replaced, view, controller, drawing } = running;
  controller.abort();
  clearTimeout(drawing);
  setRunning(null);
  if (interruption && !turn.answer && !turn.reasoning) {
    chat.turns.splice(-1, 1, ...(replaced ? [replaced] : []));
    show(chat);
    if (!replaced) $("message").value = [turn.question, $("message").value].filter(Boolean).join("\n\n");
    else if (replaced.question !== turn.question) edit(turn.question);
    return;
  }
  turn.note = interruption ?? turn.note;
  following(() => (drawAnswer(view, turn), $("log").append(actions)));
  view.querySelector(".answer").ariaBusy = "false";
  chat.updated = Date.now();
  saveChat(chat);
}

function stop() {
  if (running) finish("stopped");
}

function explain(error) {
  if (error instanceof TypeError) return "The server cannot be reached.";
  return error.code === "context_length_exceeded" ? `${error.message}. New chat starts afresh.` : error.message;
}

function edit(text) {
  const editor = fromTemplate("editor");
  const box = Object.assign(editor.querySelector("textarea"), { value: text });
  submitOnEnter(box);
  editor.onsubmit = (event) => (event.preventDefault(), box.value.trim() && ask(box.value.trim(), true));
  editor.onreset = () => (editor.replaceWith(actions), actions.lastElementChild.focus());
  editor.addEventListener("keydown", (event) => event.key === "Escape" && editor.reset());
  following(() => actions.replaceWith(editor));
  box.focus();
}

actions.append(
  copyButton("Copy answer", () => chat.turns.at(-1).answer),
  button("Retry", () => ask(chat.turns.at(-1).question, true)),
  button("Edit", () => edit(chat.turns.at(-1).question)),
);
submitOnEnter($("message"));
$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = $("message").value.trim();
  if (running || !question) return;
  $("message").value = "";
  ask(question);
});
// Send and Stop take each other's place, and neither must get the second half of a double click.
$("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
$("stop").addEventListener("click", (event) => event.detail < 2 && stop());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) stop();
});
$("clear").addEventListener("click", startNewChat);
// Leaving cuts the stream, and a browser may report that before or after this event.
addEventListener("pagehide", () => {
  stop();
  const typed = [...document.querySelectorAll(".editor textarea, #message")].map((box) => box.value);
  remember("draft", typed.filter(Boolean).join("\n\n"));
});
onChatChangedElsewhere((id) => {
  if (id !== chat.id) return;
  if (!running && !$("log").querySelector(".editor")) return show(loadChat(id) ?? newChat());
  chat.id = newChat().id; // both tabs have gone on from the same place, so this one's becomes a chat of its own
  remember("chat", chat.id);
});
setUpChatList({ current: () => chat, open, leave: startNewChat });

$("message").value ||= recall("draft") ?? "";
show(loadChat(recall("chat")) ?? newChat());
watchServer();
