// Asking the server for long work, and showing its progress, warnings and errors.
import { $, element } from "./elements.js";

const running = new Map();

/** Run `work(job)`, with its messages in `notes`. It replaces the job that last used them. */
export async function start(notes, work) {
  stop(notes);
  const job = new Job(notes);
  running.set(notes, job);
  job.progress({ stage: "Waiting" });
  try {
    await work(job);
  } catch (error) {
    if (!job.signal.aborted) job.note("error", error.message);
  } finally {
    if (running.get(notes) === job) running.delete(notes);
    showProgress([...running.values()][0]?.state);
  }
}

export function stop(notes) {
  running.get(notes)?.abort();
  running.delete(notes);
  notes.replaceChildren();
}

function showProgress(state) {
  $("status").hidden = !state;
  $("stage").textContent = state ? `${state.stage}…` : "";
  const bar = document.querySelector("progress");
  if (state?.total) bar.value = state.done / state.total;
  else bar.removeAttribute("value");
}

class Job extends AbortController {
  constructor(notes) {
    super();
    this.notes = notes;
  }

  progress(state) {
    showProgress((this.state = state));
  }

  note(className, text) {
    const isShown = (notes) => [...notes.children].some((note) => note.textContent === text);
    if (![this.notes, $("scan-notes")].some(isShown)) this.notes.append(element("p", { className }, text));
  }

  async fetch(address, options = {}) {
    const response = await fetch(address, { ...options, signal: this.signal }).catch(() => {
      throw new Error("The viewer does not answer. Start ctvlp view again, and open the address that it prints.");
    });
    if (response.ok) return response;
    const { detail } = await response.json().catch(() => ({}));
    throw new Error(typeof detail === "string" ? detail : `The viewer refused that: ${response.statusText}.`);
  }

  /** The result of one of the server's jobs. `input` is an object, or a file. */
  async ask(address, input = {}) {
    const json = { body: JSON.stringify(input), headers: { "Content-Type": "application/json" } };
    const response = await this.fetch(address, { method: "POST", ...(input instanceof File ? { body: input } : json) });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
      this.signal.throwIfAborted();
      const lines = (rest + chunk.value).split("\n");
      rest = lines.pop();
      for (const event of lines.map((line) => JSON.parse(line))) {
        if ("result" in event) return event.result;
        if ("error" in event) throw new Error(event.error);
        if ("warning" in event) this.note("warning", event.warning);
        else this.progress(event);
      }
    }
    throw new Error("The viewer stopped before it had finished.");
  }

  async image(address) {
    this.progress({ stage: "Drawing" });
    const buffer = await (await this.fetch(address)).arrayBuffer();
    this.signal.throwIfAborted();
    return buffer;
  }
}
