// The server draws every screen. This sends the forms, and keeps the screen equal to what the server would draw now.
// It follows the report's script, whose charts it uses. Each screen's own script follows it, and hears "drawn" after a change.

const lost = document.querySelector("#lost");
const typed = new WeakSet(); // controls that hold what the server has not got
const sources = new WeakMap(); // each chart as the server drew it
const unsent = new Set(); // forms to send again when the server answers
const inFlight = new WeakMap(); // what each self-saving form is sending
const TEXT = "textarea, input:not([type])";
let turn = Promise.resolve(); // forms are sent in order, so that Plan comes after the edit before it
let sending = 0;
let generation = 0;
let drawn = null;
let pressed = false; // a button must not move between the press and the release

const isAuto = (form) => form?.matches("[data-auto][method=post]");
const isTyped = (form) => [...form.elements].some((each) => typed.has(each));
const bodyOf = (form) => new URLSearchParams(new FormData(form));
const one = (selector, root = document) => root.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const button = (label, onclick) => make("button", { type: "button", onclick }, label);

// Shows why an action with no form of its own failed.
const refusal = document.body.appendChild(make("div", { id: "refusal", className: "card row", role: "alert", hidden: true }));
function refuse(text) {
  refusal.replaceChildren(make("p", { className: "error" }, text ?? ""), button("Close", () => refuse()));
  refusal.hidden = !text;
}

// Drafts: the tab stores typed text until the server has it, so that it outlives a reload, Back or a failed save.
const DRAFT = `draft ${document.querySelector("footer").textContent} `;

function draftKey(form) {
  const fixed = [...form.querySelectorAll("[type=hidden]")].map((each) => each.value);
  return DRAFT + JSON.stringify([form.getAttribute("action"), isAuto(form) || location.search, fixed]);
}

// A self-saving form also sends the text that typing began from, so that the server can tell a conflict.
function requestOf(form) {
  const body = bodyOf(form);
  const based = form.querySelector("[data-base]");
  if (based) body.set("base", based.dataset.base);
  if (based && "merges" in based.dataset) body.set("original", based.defaultValue);
  return body;
}

function storeDraft(form) {
  if (form?.getAttribute("method") !== "post") return;
  const texts = [...form.querySelectorAll(TEXT)].filter((each) => typed.has(each));
  if (!texts.length) return sessionStorage.removeItem(draftKey(form));
  const controls = texts.map((each) => [each.name, each.value, each.defaultValue, each.dataset.base]);
  const request = isAuto(form) && [form.getAttribute("action"), String(requestOf(form))];
  sessionStorage.setItem(draftKey(form), JSON.stringify({ controls, request }));
}

function restoreDrafts() {
  const forms = new Map([...document.querySelectorAll("main form[method=post]")].map((form) => [draftKey(form), form]));
  for (const key of Object.keys(sessionStorage).filter((each) => each.startsWith(DRAFT))) {
    const [form, stored] = [forms.get(key), sessionStorage.getItem(key)];
    const { controls, request } = JSON.parse(stored);
    if (form) {
      for (const [name, value, original, base] of controls) {
        const control = form.elements[name];
        if (!control || control.defaultValue === value) continue;
        Object.assign(control, { defaultValue: original, value });
        if (base) control.dataset.base = base;
        typed.add(control);
      }
      storeDraft(form);
      if (isAuto(form)) form.requestSubmit();
    } else if (request) {
      // It was typed on another screen. If it cannot be saved from here, it waits there.
      inTurn(make("form"), async () => {
        const reply = await post(request[0], new URLSearchParams(request[1]));
        if (!reply.error && !reply.ask && sessionStorage.getItem(key) === stored) sessionStorage.removeItem(key);
      });
    }
  }
}

// Keeps the cursor beside the same text.
function setValue(control, value) {
  const [old, cursor] = [control.value, [control.selectionStart, control.selectionEnd]];
  control.value = value;
  if (control !== document.activeElement || !control.matches(TEXT)) return;
  let same = 0;
  while (same < old.length && old[same] === value[same]) same++;
  control.setSelectionRange(...cursor.map((at) => (at < same ? at : Math.max(at + value.length - old.length, same))));
}

function enliven(root) {
  const all = (selector) => [root, ...root.querySelectorAll(selector)].filter((each) => each.matches(selector));
  for (const chart of all(".chart")) {
    sources.set(chart, chart.outerHTML);
    showValuesUnderPointer(chart);
  }
  for (const video of all("video[muted]")) video.muted = true;
  for (const log of all(".log")) requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
}

function place(fresh, put) {
  const own = document.importNode(fresh, true);
  put(own);
  if (own instanceof Element) enliven(own);
}

// Elements that stay are left alone, so that players play on and the cursor stays in its field.
function morph(old, fresh) {
  if (!(old instanceof Element)) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (typed.has(old) || old.matches(".reply")) return;
  if (old.matches(".chart")) {
    if (sources.get(old) !== fresh.outerHTML) place(fresh, (own) => old.replaceWith(own));
    return;
  }
  if (old.matches("main") && old.dataset.version !== fresh.dataset.version) {
    for (const { form } of old.querySelectorAll(".reply.error")) if (!(isAuto(form) && isTyped(form))) say(form, "");
  }
  if (old.matches("[data-keep] [type=checkbox]")) return;
  const isFold = old.tagName === "DETAILS";
  const follows = old.matches(".log") && old.scrollHeight - old.scrollTop - old.clientHeight < 30;
  if (isFold && fresh.open && !sources.get(old)) old.open = true;
  if (isFold) sources.set(old, fresh.open);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === old.getAttribute(name) || (isFold && name === "open")) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  const kind = (node) => `${node.nodeName} ${node.getAttribute?.("id")} ${node.classList?.[0]} ${node.getAttribute?.("action")}`;
  const waiting = Map.groupBy([...old.childNodes], kind);
  const pairs = [...fresh.childNodes].map((child) => [waiting.get(kind(child))?.shift(), child]);
  for (const gone of [...waiting.values()].flat()) {
    const forms = gone instanceof Element ? [gone, ...gone.querySelectorAll("form")].filter(isAuto) : [];
    if (forms.some(isTyped)) pairs.splice([...old.childNodes].indexOf(gone), 0, [gone, null]); // until it is saved
    else gone.remove();
  }
  // A new checkpoint comes unticked, and the ticks stay on those that had them.
  const keepsTicks = old.matches("[data-keep] fieldset *");
  pairs.forEach(([own, child], number) => {
    const there = old.childNodes[number] ?? null;
    if (!own && keepsTicks) child.querySelector?.("[type=checkbox]")?.removeAttribute("checked");
    if (!own) return place(child, (made) => old.insertBefore(made, there));
    if (own !== there) old.insertBefore(own, there);
    if (child) morph(own, child);
  });
  if (old.matches("[type=checkbox], [type=radio]")) old.checked = fresh.checked;
  else if (old.matches("input, textarea, select") && old.value !== fresh.value) setValue(old, fresh.value);
  if (follows) old.scrollTop = old.scrollHeight;
}

async function refresh() {
  const own = ++generation;
  try {
    const response = await fetch(location.href);
    const text = await response.text();
    if (own !== generation || sending || pressed) return;
    // An error takes the screen's place only if nothing typed would go with it.
    const fresh = new DOMParser().parseFromString(text, "text/html").querySelector("main");
    const keeps = !response.ok && [...document.querySelectorAll("input, textarea")].some((each) => typed.has(each));
    lost.hidden = Boolean(fresh) && !keeps;
    if (!lost.hidden) lost.textContent = fresh?.querySelector(".error").textContent ?? text;
    else if (text !== drawn) {
      const wasBare = !document.querySelector("main form"); // such as an error's screen
      morph(document.querySelector("main"), fresh);
      if (wasBare && fresh.querySelector("form")) restoreDrafts();
      document.dispatchEvent(new Event("drawn"));
    }
    drawn = lost.hidden ? text : null;
    for (const form of response.ok ? [...unsent] : []) if (unsent.delete(form)) form.requestSubmit();
  } catch (error) {
    if (error.name === "AbortError") return; // Firefox is leaving the page
    if (!(error instanceof TypeError && /fetch|load|network/i.test(error.message))) throw error;
    lost.textContent = "The server does not answer, so this screen is out of date. Runs go on without it.";
    lost.hidden = false;
  }
}

function post(address, body) {
  const read = async (response) => (response.headers.get("Content-Type").includes("json") ? response.json() : { error: await response.text() });
  return fetch(address, { method: "POST", body }).then(read).catch(() => ({ error: "The server does not answer.", isLost: true }));
}

function say(form, text, isError) {
  const reply = form.querySelector(":scope > .reply");
  reply.textContent = text ?? "";
  reply.classList.toggle("error", Boolean(isError));
}

// Resolves to whether the user agrees. The text up to the first line break or question mark is the title.
function ask(question, yes = "Go on") {
  const dialog = document.querySelector("#ask");
  const [, title, rest] = question.match(/^(.*?(?:\?(?=\s)|$))\s*([^]*)/m);
  dialog.querySelector("h2").textContent = title;
  dialog.querySelector("p").textContent = rest;
  dialog.querySelector("[value=yes]").textContent = yes;
  dialog.classList.toggle("destroys", /^(Delete|End)/.test(yes));
  dialog.returnValue = "no";
  dialog.showModal();
  return new Promise((answer) => dialog.addEventListener("close", () => answer(dialog.returnValue === "yes"), { once: true }));
}

function inTurn(form, work) {
  sending++;
  generation++;
  form.inert = !("auto" in form.dataset);
  const done = turn.then(work).finally(async () => {
    sending--;
    drawn = null;
    form.inert = false;
  });
  turn = done.catch(() => {});
  return done.then(refresh);
}

async function send(form) {
  const body = requestOf(form);
  const sent = [...form.elements].map((control) => [control, control.value]);
  const based = form.querySelector("[data-base]");
  let reply = await post(form.getAttribute("action"), body);
  if (reply.ask) {
    if (!(await ask(reply.ask, reply.yes))) {
      if (based) sessionStorage.removeItem(draftKey(form));
      return say(form, based && "Not saved. Load the page again to see the other text.", true);
    }
    body.set("confirmed", "yes");
    reply = await post(form.getAttribute("action"), body);
  }
  if (reply.isLost && isAuto(form)) unsent.add(form);
  say(form, reply.error ?? reply.note, reply.error);
  if (reply.error) return;
  if (reply.base) based.dataset.base = reply.base;
  for (const [control, value] of "keep" in form.dataset ? [] : sent) {
    if (control.matches(TEXT)) {
      control.defaultValue = value;
      control.value === value ? typed.delete(control) : typed.add(control); // typing may have gone on
    } else if (control.value === value) typed.delete(control);
  }
  storeDraft(form);
  if (reply.show) setTimeout(() => document.getElementById(reply.show)?.scrollIntoView({ behavior: "smooth" }), 300);
  if (reply.go) location.assign(reply.go);
}

document.addEventListener("input", ({ target }) => {
  const group = target.type === "radio" ? target.form.elements[target.name] : [target];
  for (const control of group) typed.add(control);
  if (target.matches(TEXT) && target.value === target.defaultValue) {
    typed.delete(target); // it follows the file again
    drawn = null;
  }
  if (target.form?.querySelector(":scope > .reply")) say(target.form, "");
  storeDraft(target.form);
});

document.addEventListener("change", ({ target }) => {
  const form = target.form;
  if (form && "auto" in form.dataset) form.requestSubmit();
});

// Text that failed to save, or was restored, has not changed since the field got the focus.
document.addEventListener("focusout", ({ target }) => {
  if (isAuto(target.form) && typed.has(target) && document.hasFocus()) target.form.requestSubmit();
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (!isAuto(form)) return void inTurn(form, () => send(form));
  // Leaving a field, Enter and a click on Save can all come for one change.
  const body = String(bodyOf(form));
  if (inFlight.get(form) === body || !(isTyped(form) || inFlight.has(form))) return;
  inFlight.set(form, body);
  inTurn(form, async () => {
    try {
      if (isTyped(form)) await send(form);
    } finally {
      if (inFlight.get(form) === body) inFlight.delete(form);
    }
  });
});

// The second click of a double click would press whatever button has moved under the pointer.
let lastPress = null;
document.addEventListener("click", (event) => {
  if (!event.detail || !event.target.closest("form[method=post] button, #ask button")) return;
  const isNear = lastPress && Math.hypot(event.clientX - lastPress.clientX, event.clientY - lastPress.clientY) < 5;
  if (isNear && (event.detail > 1 || event.timeStamp - lastPress.timeStamp < 500)) event.preventDefault();
  else lastPress = event;
});

addEventListener("pageshow", restoreDrafts);
addEventListener("pagehide", () => {
  for (const form of [...document.forms].filter((each) => isAuto(each) && isTyped(each))) {
    navigator.sendBeacon(form.getAttribute("action"), requestOf(form));
  }
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".command button")) return;
  getSelection().selectAllChildren(target.previousSibling);
  await navigator.clipboard?.writeText(target.previousSibling.textContent); // it needs loopback or HTTPS
});

for (const name of ["pointerdown", "pointerup", "pointercancel", "pointermove"]) {
  document.addEventListener(name, ({ buttons }) => {
    if (pressed && !buttons && drawn === null) setTimeout(refresh); // the press may have held one back
    pressed = buttons > 0;
  });
}

// A link waits for the caption or setting that leaving its field has just sent.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]:not([target], [download])");
  if (!link || !sending || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  turn.then(() => document.querySelector(".reply.error:not(:empty)") || location.assign(link.href));
});

const address = new URL(location.href);
address.searchParams.delete("token");
history.replaceState(null, "", address);
for (const chart of document.querySelectorAll(".chart")) sources.set(chart, null);
for (const fold of document.querySelectorAll("details")) sources.set(fold, fold.open);
for (const log of document.querySelectorAll(".log")) log.scrollTop = log.scrollHeight;
document.addEventListener("visibilitychange", () => document.hidden || refresh());
(async () => {
  for (;;) {
    await new Promise((wake) => setTimeout(wake, document.querySelector("progress") ? 1000 : 2000));
    if (!document.hidden && !sending) await refresh().catch(reportError);
  }
})();
