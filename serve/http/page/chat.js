// The conversation: asking, stopping, retrying and editing. Nothing typed is lost when an answer does not come.
import { streamChat } from "./api.js";
import { attached, setAttached, stillReading } from "./attach.js";
import { setUpChatList } from "./chat-list.js";
import { $, button, copyButton, element, isTouchScreen, submitOnEnter, written } from "./dom.js";
import { editedText, editorFor } from "./editor.js";
import { awaitModel, chosenModel } from "./models.js";
import { readPictures } from "./pictures.js";
import { askForKey, noteAccess, resetFigures, watchServer } from "./server.js";
import { settings } from "./settings.js";
import { countUnsaved, leaveDraft, loadChat, messagesOf, newChat, onChatChangedElsewhere, recall, remember, removeUnusedPictures, saveChat, takeDrafts } from "./store.js";
import { drawAnswer, turnView } from "./turn.js";
import { withNewVersion, withVersion } from "./versions.js";

const DRAW_MS = 50;
const SAVE_MS = 1000;
const empty = $("empty");
const actions = element("div", "row actions");
const resume = button("Undo cancel", () => edit(cancelled.get(chat.id)));
const cancelled = new Map(); // the text of each chat's last cancelled edit

let chat = null;
let running = null; // the answer in progress: { turn, earlier, replaced, view, controller, drawing }

const joined = (...texts) => texts.filter(Boolean).join("\n\n");
const hasBegun = (turn) => Boolean(turn.answer || turn.reasoning);

// Keeps the end of the conversation in view, unless the reader has scrolled away from it.
function following(change) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

// An edit that is not finished moves to the message box.
function closeEditor() {
  if (editedText()) $("message").value = joined(editedText(), $("message").value);
  $("log").querySelector(".editor")?.remove();
}

function showActions() {
  resume.hidden = !cancelled.has(chat.id);
  $("log").append(actions);
}

function viewOf(turn, index) {
  return turnView(turn, (place, selector) => {
    show(Object.assign(chat, { turns: withVersion(chat.turns, index, place) }));
    saveChat(chat);
    $("log").querySelectorAll(".turn")[index].querySelector(selector).focus();
  });
}

function show(shown) {
  closeEditor();
  chat = shown;
  remember("chat", chat.id);
  $("log").replaceChildren(empty, ...chat.turns.map(viewOf));
  if (chat.turns.length) showActions();
  $("log").scrollTop = $("log").scrollHeight;
}

function open(other) {
  stop();
  show(loadChat(other.id) ?? other);
  $("message").focus();
}

function startNewChat() {
  open(newChat());
  resetFigures();
}

function setRunning(answer) {
  const onButton = [$("send"), $("stop")].includes(document.activeElement);
  running = answer;
  awaitModel(Boolean(answer));
  $("send").hidden = Boolean(answer);
  $("stop").hidden = !answer;
  $("log").classList.toggle("running", Boolean(answer));
  if (onButton) $("message").focus();
}

// With `again`, the new turn is another version of the last one.
async function ask(question, pictures, again = false) {
  const { system, sampling } = settings();
  const earlier = chat.turns;
  const blank = { system, question, answer: "", reasoning: "", model: "", timings: null, note: "", ...(pictures?.length && { pictures }) };
  chat.turns = again ? withNewVersion(earlier, blank) : [...earlier, blank];
  const turn = chat.turns.at(-1);
  closeEditor();
  for (const stale of $("log").querySelectorAll(".problem, .actions")) stale.remove();
  if (again) $("log").lastElementChild.remove();
  const view = viewOf(turn, chat.turns.length - 1);
  const own = { turn, earlier, replaced: again ? earlier.at(-1) : null, view, controller: new AbortController(), drawing: 0 };
  own.view.querySelector(".answer").ariaBusy = "true";
  $("log").append(own.view);
  $("log").scrollTop = $("log").scrollHeight;
  setRunning(own);
  $("message").focus();
  try {
    const { turns } = chat;
    const urls = await readPictures(turns.flatMap((each) => each.pictures ?? []));
    if (Object.values(urls).includes(null)) throw new Error("This browser has lost a picture of this chat. New chat starts afresh.");
    const body = { model: chosenModel(), messages: messagesOf(turns, system, urls).slice(0, -1), ...sampling };
    for await (const event of streamChat(body, own.controller.signal)) {
      if (running !== own) return;
      noteAccess();
      awaitModel(false);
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
  const { turn, earlier, replaced, view, controller, drawing } = running;
  controller.abort();
  clearTimeout(drawing);
  setRunning(null);
  if (interruption && !hasBegun(turn)) {
    show(Object.assign(chat, { turns: earlier }));
    if (!replaced) setAttached([...(turn.pictures ?? []), ...attached()]);
    if (!replaced) $("message").value = joined(turn.question, $("message").value);
    else if (replaced.question !== turn.question) edit(turn.question);
    return;
  }
  turn.note = interruption ?? turn.note;
  following(() => (drawAnswer(view, turn), showActions()));
  view.querySelector(".answer").ariaBusy = "false";
  chat.updated = Date.now();
  saveChat(chat);
}

function stop() {
  if (running) finish("stopped");
}

function explain(error) {
  if (error instanceof TypeError) return "The server cannot be reached.";
  return error.status === 413 || error.code === "context_length_exceeded" ? `${error.message}. New chat starts afresh.` : error.message;
}

function edit(text) {
  if (text === cancelled.get(chat.id)) cancelled.delete(chat.id);
  const editor = editorFor(chat.turns.at(-1).question, text, {
    submit: (question) => ask(question, chat.turns.at(-1).pictures, true),
    cancel(typed) {
      if (typed) cancelled.set(chat.id, typed);
      showActions();
      (typed ? resume : resume.previousElementSibling).focus();
    },
  });
  following(() => actions.replaceWith(editor));
  editor.querySelector("textarea").focus();
}

// All that has been typed and is in no chat yet.
function unsent() {
  const waiting = running && !hasBegun(running.turn) && running.turn.question !== running.replaced?.question;
  return joined(waiting && running.turn.question, editedText(), $("message").value);
}

function unsentPictures() {
  const waiting = running && !hasBegun(running.turn) && !running.replaced;
  return [...((waiting && running.turn.pictures) || []), ...attached()].join(" ");
}

// A browser can crash, and a phone drops a hidden tab with no event, so work in progress is saved as it goes.
function saveProgress() {
  remember("draft", unsent());
  remember("pictures", unsentPictures());
  if (!running || !hasBegun(running.turn)) return;
  saveChat({ ...chat, updated: Date.now(), turns: [...chat.turns.slice(0, -1), { ...running.turn, note: "unfinished" }] });
}

// A tab that was only reloaded finds its own draft twice.
function restoreDrafts() {
  const drafts = new Set([recall("draft"), ...takeDrafts("text")]);
  drafts.delete(unsent());
  $("message").value = joined(...drafts, $("message").value);
  setAttached([recall("pictures"), ...takeDrafts("pictures")].join(" ").split(" ").filter(Boolean));
  saveProgress();
}

actions.append(
  copyButton("Copy answer", () => chat.turns.at(-1).answer),
  button("Retry", () => ask(chat.turns.at(-1).question, chat.turns.at(-1).pictures, true)),
  button("Edit", () => edit(chat.turns.at(-1).question)),
  resume,
);
submitOnEnter($("message"));
if (isTouchScreen()) $("message").placeholder = "Message";
$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (stillReading()) return stillReading().then(() => $("ask").requestSubmit());
  const [question, pictures] = [written($("message")), attached()];
  if (running || !(question || pictures.length)) return;
  $("message").value = "";
  setAttached([]);
  ask(question, pictures);
});
// Send and Stop take each other's place, and neither must get the second half of a double click.
$("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
$("stop").addEventListener("click", (event) => event.detail < 2 && stop());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) stop();
});
$("clear").addEventListener("click", startNewChat);
// Leaving cuts the stream, and a browser may report that before or after this event.
addEventListener("pagehide", () => (stop(), saveProgress(), leaveDraft("text", unsent()), leaveDraft("pictures", unsentPictures())));
// A page that Back brings out of the browser's cache has missed what other tabs did meanwhile.
addEventListener("pageshow", ({ persisted }) => persisted && (restoreDrafts(), open(chat)));
addEventListener("beforeunload", (event) => countUnsaved() && event.preventDefault());
document.addEventListener("visibilitychange", saveProgress);
setInterval(saveProgress, SAVE_MS);
onChatChangedElsewhere((id) => {
  if (id !== chat.id) return;
  if (!running && !$("log").querySelector(".editor")) return show(loadChat(id) ?? newChat());
  chat.id = newChat().id; // both tabs have gone on from the same place, so this one's becomes a chat of its own
  remember("chat", chat.id);
});
setUpChatList({ current: () => chat, open, leave: startNewChat });

restoreDrafts();
removeUnusedPictures(attached());
show(loadChat(recall("chat")) ?? newChat());
watchServer();
