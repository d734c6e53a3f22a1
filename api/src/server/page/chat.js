// The conversation, which lives only in this tab.

import { element, update } from "./element.js";
import { markdown } from "./markdown.js";
import { chunks, request } from "./server.js";

const [list, form, question, send, clear] = ["messages", "ask", "question", "send", "clear"].map((id) =>
  document.getElementById(id),
);
let history = [];
/** Stops the answer under way, if there is one. */
let running = null;

/** An answer on the page. It is drawn at most once a frame, however fast tokens come. */
class AnswerView {
  message = { role: "assistant", content: "", reasoning_content: "" };
  #thoughts = element("div");
  #reasoning = element("details", element("summary", "Reasoning"), this.#thoughts);
  #text = element("div.text");
  #due = false;
  root = element("article.assistant", this.#text);

  add(delta) {
    this.message.content += delta.content ?? "";
    this.message.reasoning_content += delta.reasoning_content ?? "";
    if (!this.#due) requestAnimationFrame(() => following(() => this.#draw()));
    this.#due = true;
  }

  #draw() {
    const { content, reasoning_content: reasoning } = this.message;
    this.#due = false;
    if (reasoning && !this.#reasoning.parentNode) {
      this.root.prepend(this.#reasoning);
      this.#reasoning.open = true;
    }
    if (content && !this.#text.hasChildNodes()) this.#reasoning.open = false;
    this.#thoughts.textContent = reasoning;
    update(this.#text, markdown(content));
  }
}

/** Makes a change, and stays at the end of the conversation if the reader was there. */
function following(change) {
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 60;
  change();
  if (atEnd) list.scrollTop = list.scrollHeight;
}

function summary({ usage, integrity }, finish, seconds) {
  const tokens = usage.completion_tokens;
  const repairs = integrity.repairs.length;
  const level = integrity.verify;
  return [
    tokens > 1 ? `${tokens} tokens, ${((tokens - 1) / seconds).toFixed(1)} a second` : "1 token",
    level === "off" ? "not verified" : `verified (${level})`,
    repairs > 0 && `${repairs} ${repairs > 1 ? "faults" : "fault"} repaired`,
    finish === "length" && "cut off, as the context is full",
  ]
    .filter(Boolean)
    .join(" · ");
}

async function ask(content, signal) {
  const [view, messages] = [new AnswerView(), history];
  const turn = { role: "user", content };
  list.append(element("article.user", content), view.root);
  list.scrollTop = list.scrollHeight;
  let note;
  try {
    const body = { messages: [...messages, turn], stream: true, stream_options: { include_usage: true } };
    const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
    let start, finish;
    for await (const chunk of chunks(response)) {
      start ??= performance.now();
      finish ??= chunk.choices[0]?.finish_reason;
      view.add(chunk.choices[0]?.delta ?? {});
      if (chunk.usage) note = element("footer", summary(chunk, finish, (performance.now() - start) / 1000));
    }
    messages.push(turn, view.message);
  } catch (error) {
    if (signal.aborted) {
      note = element("footer", "stopped");
      messages.push(turn, view.message);
    } else {
      note = element("footer.problem", `${error.message}. This turn is left out of the chat.`);
      question.value ||= content;
    }
  }
  following(() => view.root.append(note));
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = question.value;
  if (!content.trim()) return;
  [running, question.value, send.textContent] = [new AbortController(), "", "Stop"];
  await ask(content, running.signal);
  [running, send.textContent] = [null, "Send"];
});

question.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
});

clear.addEventListener("click", () => {
  running?.abort();
  history = [];
  list.replaceChildren();
  question.focus();
});
