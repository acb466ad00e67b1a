// The server draws every screen. This sends the forms, and keeps the screen equal to what the server would draw now.
// It follows the report's script, whose charts it uses.

const lost = document.querySelector("#lost");
const typed = new WeakSet(); // controls that hold what the server has not got
const sources = new WeakMap(); // each chart as the server drew it
let turn = Promise.resolve(); // forms are sent in order, so that Plan comes after the edit before it
let sending = 0;
let generation = 0;
let drawn = null;
let pressed = false; // a button must not move between the press and the release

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
  const isFold = old.tagName === "DETAILS";
  const follows = old.matches(".log") && old.scrollHeight - old.scrollTop - old.clientHeight < 30;
  if (isFold && fresh.open && !sources.get(old)) old.open = true;
  if (isFold) sources.set(old, fresh.open);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === old.getAttribute(name) || (isFold && name === "open") || name === "data-playing") continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  const kind = (node) => `${node.nodeName} ${node.getAttribute?.("id")} ${node.classList?.[0]} ${node.getAttribute?.("action")}`;
  const waiting = Map.groupBy([...old.childNodes], kind);
  const pairs = [...fresh.childNodes].map((child) => [waiting.get(kind(child))?.shift(), child]);
  for (const gone of [...waiting.values()].flat()) gone.remove();
  pairs.forEach(([own, child], number) => {
    const there = old.childNodes[number] ?? null;
    if (!own) return place(child, (made) => old.insertBefore(made, there));
    if (own !== there) old.insertBefore(own, there);
    morph(own, child);
  });
  if (old.matches("[type=checkbox], [type=radio]")) old.checked = fresh.checked;
  else if (old.matches("input, textarea, select") && old.value !== fresh.value) old.value = fresh.value;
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
    else if (text !== drawn) morph(document.querySelector("main"), fresh);
    drawn = lost.hidden ? text : null;
  } catch (error) {
    if (!(error instanceof TypeError && /fetch|load|network/i.test(error.message))) throw error;
    lost.textContent = "The server does not answer, so this screen is out of date. Runs go on without it.";
    lost.hidden = false;
  }
}

async function post(address, body) {
  const response = await fetch(address, { method: "POST", body }).catch(() => null);
  if (!response) return { error: "The server does not answer. Nothing was sent." };
  return response.headers.get("Content-Type").includes("json") ? response.json() : { error: await response.text() };
}

function say(form, text, isError) {
  const reply = form.querySelector(":scope > .reply");
  reply.textContent = text ?? "";
  reply.classList.toggle("error", Boolean(isError));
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
  const body = new URLSearchParams(new FormData(form));
  const sent = [...form.elements].map((control) => [control, control.value]);
  const based = form.querySelector("[data-base]");
  if (based) body.set("base", based.dataset.base);
  let reply = await post(form.getAttribute("action"), body);
  if (reply.ask) {
    if (!confirm(reply.ask)) return say(form, based && "Not saved. Load the page again to see the other text.", true);
    body.set("confirmed", "yes");
    reply = await post(form.getAttribute("action"), body);
  }
  say(form, reply.error ?? reply.note, reply.error);
  if (reply.error) return;
  if (reply.base) based.dataset.base = reply.base;
  if (!("keep" in form.dataset)) for (const [control, value] of sent) if (control.value === value) typed.delete(control);
  if (reply.show) setTimeout(() => document.getElementById(reply.show)?.scrollIntoView({ behavior: "smooth" }), 300);
  if (reply.go) location.assign(reply.go);
}

async function upload(form, files) {
  const size = Number(form.dataset.chunk);
  const problems = [];
  let go;
  for (const [number, file] of files.entries()) {
    const query = new URLSearchParams(new FormData(form));
    const own = { file: file.name, size: file.size, id: Math.floor(Math.random() * 1e15) };
    for (const [name, value] of Object.entries(own)) query.set(name, value);
    for (let offset = 0; offset < file.size || !offset; offset += size) {
      say(form, `File ${number + 1} of ${files.length}: ${file.name}, ${Math.floor((100 * offset) / (file.size || 1))}%`);
      query.set("offset", offset);
      const reply = await post(`/upload?${query}`, new Blob([file.slice(offset, offset + size)]));
      if (reply.error) {
        problems.push(reply.error);
        break;
      }
      go = reply.go;
    }
  }
  const added = `Added ${files.length - problems.length} of ${files.length}.`;
  say(form, [added, ...new Set(problems)].join("\n"), problems.length);
  if (!problems.length && location.pathname !== "/footage") location.assign(go);
}

document.addEventListener("input", ({ target }) => {
  const group = target.type === "radio" ? target.form.elements[target.name] : [target];
  for (const control of group) typed.add(control);
  if (target.form?.querySelector(":scope > .reply")) say(target.form, "");
});

document.addEventListener("change", ({ target }) => {
  const form = target.form;
  if (target.type === "file") {
    const files = [...target.files];
    target.value = "";
    if (form.reportValidity()) inTurn(form, () => upload(form, files));
  } else if (form && "auto" in form.dataset) form.requestSubmit();
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (form.dataset.chunk) form.querySelector("[type=file]").click();
  // Enter, and a click on Save, both come after a change that has been sent.
  else inTurn(form, () => ("auto" in form.dataset && ![...form.elements].some((each) => typed.has(each)) ? null : send(form)));
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".command button")) return;
  getSelection().selectAllChildren(target.previousSibling);
  await navigator.clipboard?.writeText(target.previousSibling.textContent); // it needs loopback or HTTPS
});

for (const name of ["pointerdown", "pointerup", "pointercancel", "pointermove"]) {
  document.addEventListener(name, ({ buttons }) => (pressed = buttons > 0));
}

document.addEventListener("click", ({ target }) => {
  const video = target.closest(".play")?.firstChild;
  if (!video) return;
  if (!video.paused) return video.pause();
  for (const other of document.querySelectorAll(".play video")) other.pause();
  video.play().catch(() => {}); // its error event says why
});
for (const name of ["play", "pause"]) {
  document.addEventListener(name, ({ target }) => target.parentNode?.toggleAttribute("data-playing", name === "play"), true);
}

// A link waits for the caption or setting that leaving its field has just sent.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]:not([target], [download])");
  if (!link || !sending || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  turn.then(() => document.querySelector(".reply.error:not(:empty)") || location.assign(link.href));
});

// A clip that cannot be decoded says why, in place of a dead player.
document.addEventListener("error", async ({ target }) => {
  const note = target.closest?.(".shot")?.querySelector("form[data-auto]");
  if (!note) return;
  const answer = new DOMParser().parseFromString(await (await fetch(target.src)).text(), "text/html");
  say(note, answer.querySelector("main .error")?.textContent ?? "This browser cannot play H.264.", true);
}, true);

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
