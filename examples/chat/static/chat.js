import "/spending-notice.js";

const [log, text, send, stop, notice, problem, meters, meter, model] =
  "log text send stop notice problem meters meter model".split(" ").map((id) => document.getElementById(id));
const history = [];
let running = null;

const showLatest = () => (log.scrollTop = log.scrollHeight);
new ResizeObserver(showLatest).observe(log); // the notice takes room from it

function bubble(role, content) {
  const element = Object.assign(document.createElement("p"), { className: role, textContent: content });
  log.append(element);
  showLatest();
  return element;
}

function setRunning(controller) {
  running = controller;
  send.hidden = Boolean(running);
  stop.hidden = !running;
  log.ariaBusy = String(Boolean(running)); // so that a reply is read out once, not word by word
}

async function ask(content) {
  const question = { role: "user", content };
  const [asked, answer] = [bubble("user", content), bubble("assistant", "")];
  let refusal = null;
  try {
    const response = await fetch("/chat", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify([...history, question]),
      signal: running.signal,
    });
    if (response.ok) {
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let piece; !(piece = await reader.read()).done; ) {
        answer.append(piece.value);
        showLatest();
      }
    } else {
      const body = await response.json();
      if (response.status === 429) refusal = body;
      else problem.textContent = body.error?.message ?? body.detail[0].msg ?? body.detail;
    }
  } catch (error) {
    if (error.name !== "AbortError") problem.textContent = "The reply was cut off.";
  }

  if (answer.textContent) {
    history.push(question, { role: "assistant", content: answer.textContent });
  } else {
    asked.remove();
    answer.remove();
    text.value = `${content} ${text.value}`.trim(); // unanswered text goes back to the input
  }
  if (refusal) notice.show(refusal);
  else notice.refresh();
}

text.form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = text.value.trim();
  if (running || !content) return;
  text.value = problem.textContent = "";
  text.focus();
  setRunning(new AbortController());
  await ask(content);
  setRunning(null);
});

stop.addEventListener("click", () => running.abort());

notice.addEventListener("spending-change", ({ detail: { windows } }) => {
  if (!windows) return; // a refusal speaks of one window only
  const rows = windows.map(({ period, share, state, remaining }) => {
    const row = meter.content.firstElementChild.cloneNode(true);
    const [name, figure, bar] = row.children;
    row.className = state;
    name.textContent = period === "day" ? "Messages today" : "This session";
    bar.value = share;
    figure.textContent = remaining === undefined ? `${Math.floor(bar.value * 100)}% used` : `${remaining} left`;
    return row;
  });
  meters.replaceChildren(...rows);
});

const about = await (await fetch("/model")).json();
model.textContent = about.scripted ? "Scripted replies: no model is called" : about.name;
