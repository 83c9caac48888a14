// The server's API, as the page uses it.
import { recall, remember } from "./store.js";

let key = recall("key"); // gone with the tab

export class Refusal extends Error {
  constructor(status, message, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export function setKey(given) {
  key = given;
  remember("key", key);
}

export async function call(route, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `the server answered ${response.status}`, body?.error?.code);
}

// Yields the events of one answer. A stream that ends without [DONE] was cut.
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { continuous_timings: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith(":")) continue; // a comment, sent while the answer waits
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the answer was cut off");
}

// Prometheus samples by name, without the prefix: a list for each, with a value for each model.
// `process` differs from one run of the server to the next.
export async function readMetrics() {
  const text = await (await call("metrics", { signal: AbortSignal.timeout(5000) })).text();
  const samples = text.matchAll(/^ringmill:(\w+)\{.*\} (\S+)$/gm);
  const process = text.match(/^(process_start_time_seconds|ringmill:generation_tokens_created).*$/gm)?.join();
  const values = {};
  for (const [, name, value] of samples) (values[name] ??= []).push(Number(value));
  return { process, ...values };
}
