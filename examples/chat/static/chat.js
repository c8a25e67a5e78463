import "/spending-notice.js";
import { Conversation } from "./conversation.js";

const [log, text, send, stop, notice, problem, model, pay, receipt] =
  "log text send stop notice problem model pay receipt".split(" ").map((id) => document.getElementById(id));
const conversation = new Conversation(log);
notice.names = { "large-model": "large-model limit" };
let running = null; // the AbortController of the reply that is being written

function post(path, data, signal) {
  const headers = { "Content-Type": "application/json" };
  return fetch(path, { method: "POST", headers, body: JSON.stringify(data), signal });
}

function setRunning(controller) {
  running = controller;
  if ([send, stop].includes(document.activeElement)) text.focus(); // a hidden button would drop the focus
  send.hidden = Boolean(running);
  stop.hidden = !running;
  log.ariaBusy = String(Boolean(running)); // so that a reply is read out once, not word by word
}

async function ask(content) {
  const question = conversation.add("user", content);
  const messages = conversation.messages();
  const answer = conversation.add("assistant", "");
  let refusal = null;
  try {
    const response = await post("/chat", messages, running.signal);
    if (response.ok) {
      answer.dataset.model = decodeURIComponent(response.headers.get("X-Model"));
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let piece; !(piece = await reader.read()).done; ) conversation.extend(answer, piece.value);
    } else {
      const failure = await response.json();
      if (failure.error) refusal = failure; // a 429, or a 503 while Redis is down
      else problem.textContent = `Your message could not be sent. ${failure.detail}`;
    }
  } catch (error) {
    if (error.name !== "AbortError") {
      problem.textContent = answer.textContent ? "The reply was cut off." : "Your message could not be sent.";
    }
  }

  if (!answer.textContent) {
    question.remove();
    answer.remove();
    text.value = `${content} ${text.value}`.trim(); // unanswered text goes back to the input
  }
  setRunning(null);
  if (refusal) notice.show(refusal);
  else notice.refresh();
}

text.form.addEventListener("submit", (event) => {
  event.preventDefault();
  const content = text.value.trim();
  if (running || !content) return;
  text.value = problem.textContent = "";
  text.focus();
  setRunning(new AbortController());
  ask(content);
});

// Stop takes Send's place, so the second half of a double click lands on it.
stop.addEventListener("click", (event) => (event.detail > 1 ? text.focus() : running.abort()));

// A payment's id counts once, so trying again after a failure cannot pay twice.
let payment = crypto.randomUUID();
pay.addEventListener("click", async (event) => {
  if (event.detail > 1) return;
  const paid = await post("/pretend-payment", { payment }).then(({ ok }) => ok, () => false);
  if (paid) payment = crypto.randomUUID();
  receipt.textContent = paid ? "Added, for free. They pay once your limit is full." : "The credits could not be added.";
  notice.refresh();
});

addEventListener("online", () => (problem.textContent = ""));

const about = await (await fetch("/model")).json();
model.textContent = about.scripted ? "Scripted replies: no model is called" : about.name;
