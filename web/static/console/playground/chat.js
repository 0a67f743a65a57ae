// The playground's composer and settings.
import { Turn } from "./turn.js";

const ids = "playground turns problem composer message send stop settings warning clear";
const page = Object.fromEntries(ids.split(" ").map((id) => [id, document.getElementById(id)]));
const urls = page.playground.dataset;
const fields = page.settings.elements;
const options = [...page.settings.querySelectorAll("[data-option]")];
const UNSET = { seed: "random", steps: "block size" };
let conversation = [];
let running = null;

function tell(element, text) {
  element.textContent = text;
  element.hidden = !text;
}

async function call(url, body, keepalive = false) {
  const headers = { "Content-Type": "application/json", "X-CSRFToken": urls.csrf };
  const post = body && { method: "POST", headers, body: JSON.stringify(body), keepalive };
  const response = await fetch(url, post).catch(() => {
    throw new Error("The server is not answering.");
  });
  if (response.redirected) throw new Error("Your session has ended. Reload the page to log in.");
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  throw new Error(answer?.error?.message ?? `The server answered with status ${response.status}.`);
}

// An empty option is not sent, and shows the model's default.
async function showDefaults() {
  const name = fields.model.value;
  const { defaults, warning } = await call(`${urls.model}?${new URLSearchParams({ name })}`).catch(
    (error) => ({ defaults: {}, warning: error.message }),
  );
  if (name !== fields.model.value) return;
  tell(page.warning, warning);
  for (const option of options) {
    const shown = defaults[option.name] ?? UNSET[option.name] ?? "default";
    if (option.options) option.options[0].text = shown === "default" ? shown : `${shown} (default)`;
    else option.placeholder = shown;
    option.dispatchEvent(new Event("input"));
  }
}

function bodyFor(content) {
  const body = { model: fields.model.value };
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  if (fields.raw.checked) body.prompt = content;
  else body.messages = [...system, ...conversation, { role: "user", content }];
  for (const { name, value, type } of options) {
    if (value) body[name] = type === "number" ? Number(value) : value;
  }
  return body;
}

function setBusy(busy) {
  page.send.hidden = page.clear.disabled = busy;
  page.stop.hidden = !busy;
}

async function send() {
  const content = page.message.value;
  if (page.send.hidden || !content.trim() || !page.settings.reportValidity()) return;
  const body = bodyFor(content);
  tell(page.problem, "");
  setBusy(true);
  try {
    running = new Turn(content, await call(urls.jobs, body));
    if (page.message.value === content) page.message.value = "";
    page.turns.append(running.root);
    page.turns.scrollTop = page.turns.scrollHeight;
    growth.observe(running.root);
    await running.watch();
    if (body.messages && running.film.text) {
      conversation.push({ role: "user", content }, { role: "assistant", content: running.film.text });
    }
  } catch (error) {
    tell(page.problem, error.message);
  }
  running = null;
  const stopHadFocus = document.activeElement === page.stop;
  setBusy(false);
  if (stopHadFocus) page.message.focus();
}

function stop() {
  if (running) call(running.job.stop, {}, true).catch(({ message }) => tell(page.problem, message));
}

// The view follows a growing answer, unless the reader has scrolled away from it.
let knownHeight = 0;
const growth = new ResizeObserver(() => {
  const { scrollHeight, scrollTop, clientHeight } = page.turns;
  if (scrollTop + clientHeight > knownHeight - 40) page.turns.scrollTop = scrollHeight;
  knownHeight = scrollHeight;
});

page.composer.onsubmit = (event) => (event.preventDefault(), send());
page.settings.onsubmit = (event) => event.preventDefault();
page.stop.onclick = stop;
addEventListener("pagehide", stop);
page.playground.addEventListener("keydown", (event) => event.key === "Escape" && stop());
page.message.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send();
  }
};
page.clear.onclick = () => {
  conversation = [];
  growth.disconnect();
  for (const turn of page.turns.querySelectorAll("article")) turn.remove();
  tell(page.problem, "");
  page.message.focus();
};
for (const button of page.turns.querySelectorAll("[data-suggestion]")) {
  button.onclick = () => {
    page.message.value = button.textContent;
    page.message.focus();
    send();
  };
}
for (const slider of page.settings.querySelectorAll("[type=range]")) {
  const field = slider.previousElementSibling;
  slider.oninput = () => (field.value = slider.value);
  field.oninput = () => (slider.value = field.value || field.placeholder);
}
fields.model.onchange = showDefaults;
showDefaults();
