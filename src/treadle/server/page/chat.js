// The conversation. It lives in this tab alone.

import { chatChunks } from "./api.js";
import { announce, byId, element, number } from "./dom.js";

const log = byId("messages");
const prompt = byId("prompt");
let history = [];
let running = null; // the AbortController of the reply that is streaming

/** One reply as it arrives: its text on the page, and what is needed for its figures. */
class Reply {
  content = new Text();
  reasoning = new Text();
  figures = element("p", "figures", "Waiting for the first token");
  node = element("div", "reply", paragraph("reasoning", this.reasoning), paragraph("content", this.content), this.figures);
  sentAt = performance.now();

  add(chunk) {
    this.usage = chunk.usage ?? this.usage;
    const choice = chunk.choices[0];
    if (!choice) return;
    this.finishReason = choice.finish_reason;
    this.lastAt = performance.now();
    const { content = "", reasoning = "" } = choice.delta;
    if (!content && !reasoning) return;
    if (!this.firstAt) this.figures.textContent = "";
    this.firstAt ??= this.lastAt;
    following(() => {
      this.content.appendData(content);
      this.reasoning.appendData(reasoning);
    });
  }

  showFigures() {
    const { completion_tokens: tokens, prompt_tokens: promptTokens } = this.usage;
    const cached = this.usage.prompt_tokens_details.cached_tokens;
    const seconds = (this.lastAt - this.firstAt) / 1000;
    const speed = tokens > 1 && seconds > 0 ? `${number((tokens - 1) / seconds, 1)} tokens/s` : "";
    const parts = [
      tokens === 1 ? "1 token" : `${number(tokens)} tokens`,
      this.firstAt && `first after ${number(this.firstAt - this.sentAt)} ms`,
      `${number(cached)} of ${number(promptTokens)} prompt tokens cached`,
      this.finishReason === "length" && "cut off at the token limit",
    ];
    const rest = parts.filter(Boolean).join(" · ");
    this.figures.replaceChildren(element("b", "", speed), speed ? ` · ${rest}` : rest);
  }
}

const paragraph = (className, text) => Object.assign(element("p", className, text), { dir: "auto" });

let scrollIsDue = false;

/** Change the log, and keep its end in view unless the reader has scrolled away from it. */
function following(change) {
  // Measuring forces a layout, so it is done once a frame and not once a token.
  if (!scrollIsDue) {
    const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 48;
    scrollIsDue = true;
    requestAnimationFrame(() => {
      scrollIsDue = false;
      if (wasAtEnd) log.scrollTop = log.scrollHeight;
    });
  }
  change();
}

function request(messages) {
  const system = byId("system").value.trim();
  const setting = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: setting("temperature"),
    max_tokens: setting("max-tokens"),
  };
}

async function send(text) {
  const [conversation, question] = [history, { role: "user", content: text }];
  const [bubble, reply] = [paragraph("user", text), new Reply()];
  log.append(bubble, reply.node);
  log.scrollTop = log.scrollHeight;
  setRunning(new AbortController());
  try {
    for await (const chunk of chatChunks(request([...conversation, question]), running.signal)) {
      reply.add(chunk);
    }
    following(() => reply.showFigures());
  } catch (error) {
    const isStopped = running.signal.aborted;
    if (!isStopped) announce(byId("chat-error"), `The request failed: ${error.message}`);
    if (!reply.firstAt) {
      // Nothing came of it, so the message goes back to where it can be sent again.
      if (conversation === history) prompt.value = [text, prompt.value].filter(Boolean).join("\n");
      bubble.remove();
      reply.node.remove();
      return;
    }
    following(() => (reply.figures.textContent = isStopped ? "Stopped" : "Broken off"));
  } finally {
    setRunning(null);
  }
  const answer = { role: "assistant", content: reply.content.data };
  conversation.push(question, { ...answer, reasoning: reply.reasoning.data || undefined });
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement?.matches("#send, #stop")) prompt.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  log.ariaBusy = String(Boolean(running)); // a screen reader then reads the reply once, whole
}

function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("show-settings").ariaExpanded = String(shown);
}

export function startChat() {
  const composer = byId("composer");
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    const text = prompt.value;
    if (running || !text.trim()) return;
    prompt.value = "";
    announce(byId("chat-error"));
    send(text);
  });
  composer.addEventListener("invalid", () => showSettings(true), { capture: true });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) running?.abort();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("show-settings").addEventListener("click", () => showSettings(byId("settings").hidden));
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    log.replaceChildren();
    announce(byId("chat-error"));
    prompt.focus();
  });
}
