// The pictures that wait beside the message box. They come by paste, drop or the button.
import { $, button, element } from "./dom.js";
import { canSee } from "./models.js";
import { holdPicture, storePictures, thumbnail } from "./pictures.js";

// Every message sends the chat's pictures again, and a request has 16 MiB.
const LONGEST = 2048;
const SMALL_BYTES = 1 << 20;
const SERVER_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

let ids = [];
let reading = Promise.resolve();
let unread = 0;

export const attached = () => ids;

// Null, or a promise for the moment when the files that were given have all been read.
export const stillReading = () => (unread ? reading : null);

export function setAttached(given) {
  ids = [...new Set(given)];
  $("attached").replaceChildren(...ids.map(item));
  $("attached").hidden = !ids.length;
  say("");
}

function item(id, index) {
  const remove = button("×", () => (setAttached(ids.filter((other) => other !== id)), $("message").focus()));
  remove.ariaLabel = `Remove picture ${index + 1}`;
  const entry = element("li", "");
  entry.append(thumbnail(id, index), remove);
  return entry;
}

function say(problem) {
  Object.assign($("attach-problem"), { textContent: problem, hidden: !problem });
}

async function asUrl(file) {
  const image = await createImageBitmap(file); // turned as its EXIF says
  const scale = Math.min(1, LONGEST / Math.max(image.width, image.height));
  if (file.size <= SMALL_BYTES && scale >= 0.5 && SERVER_TYPES.includes(file.type)) {
    return new Promise((resolve, reject) => {
      Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result), onerror: reject }).readAsDataURL(file);
    });
  }
  const [width, height] = [image.width, image.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(element("canvas", ""), { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

function attach(files) {
  if (!canSee()) return say(`${$("model").value} cannot see pictures.`);
  unread += 1;
  reading = reading.then(async () => {
    const urls = await Promise.all(files.map((file) => asUrl(file).catch(() => null)));
    const added = urls.filter(Boolean).map((url) => holdPicture(url));
    setAttached([...ids, ...added]);
    say(files.flatMap(({ name }, index) => (urls[index] ? [] : `${name} is not a picture that this browser can read.`)).join(" "));
    storePictures(added);
    unread -= 1;
  });
  $("message").focus();
}

$("attach").onclick = () => $("attach-file").click();
$("attach-file").onchange = ({ target }) => (attach([...target.files]), (target.value = ""));
$("message").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // An office program copies text together with a picture of it.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  if (canSee()) event.preventDefault();
  attach([...files]);
});
// Or the browser would leave the page for the file.
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
