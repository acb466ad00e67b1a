// Files that are dropped on any screen. The tray lies outside what the server draws.
{
  const uploads = [];
  const nameField = make("input", { ariaLabel: "Name", required: true });
  const naming = make("form", { className: "row", hidden: true }, nameField, make("button", { className: "main" }, "Upload"));
  const [total, list, badName] = [make("b", { role: "status" }), make("ul"), make("p", { className: "error", hidden: true })];
  const onward = make("a", { className: "button main", hidden: true }, "Prepare");
  const closing = button("Close", () => {
    for (const each of uploads.splice(0)) cancel(each);
    list.replaceChildren();
    paintUploads();
  });
  const head = make("div", { className: "row" }, total, onward, closing);
  const tray = document.body.appendChild(make("div", { id: "uploads", className: "card stack", hidden: true }, head, naming, badName, list));
  const veil = document.body.appendChild(make("p", { id: "veil", hidden: true }));
  const inState = (...states) => uploads.filter((each) => states.includes(each.state));
  const sizeText = (bytes) => (bytes < 2 ** 20 ? `${Math.ceil(bytes / 1024)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);

  function paintUploads() {
    const [unnamed, open, done] = [inState("unnamed"), inState("waiting", "sending"), inState("done")].map((some) => some.length);
    const where = uploads.findLast((each) => each.place)?.place;
    tray.hidden = !uploads.length;
    naming.hidden = !unnamed;
    badName.hidden ||= !unnamed;
    total.textContent = unnamed ? `Name the dataset of ${counted(unnamed, "file")}` : `${done} of ${counted(uploads.length, "file")} added${where ? ` to ${where.path}` : ""}`;
    closing.textContent = open || unnamed ? "Cancel all" : "Close";
    onward.hidden = Boolean(open || unnamed || !done) || one("#raw")?.dataset.drop === where.path;
    if (where) onward.href = where.go;
  }

  function setState(upload, state, text) {
    Object.assign(upload, { state }).row.className = state;
    upload.note.textContent = text;
    upload.button.textContent = state === "failed" || state === "cancelled" ? "Retry" : "Cancel";
    upload.button.hidden = state === "done";
  }

  function cancel(upload) {
    if (upload.state === "done") return;
    setState(upload, "cancelled", "Cancelled");
    upload.request?.abort();
  }

  function enlist({ file, name }) {
    const upload = { file, name, bar: make("progress", { max: file.size || 1, value: 0, ariaLabel: name }), note: make("small") };
    upload.button = button("", () => {
      if (upload.button.textContent === "Cancel") cancel(upload);
      else setState(upload, upload.place ? "waiting" : "unnamed", sizeText(file.size));
      sendWaiting();
    });
    upload.row = list.appendChild(make("li", {}, make("span", {}, name), upload.button, upload.bar, upload.note));
    setState(upload, "unnamed", sizeText(file.size));
    uploads.push(upload);
    return upload;
  }

  // Unlike fetch, this tells how much has been sent.
  function sendChunk(upload, query, offset) {
    const request = (upload.request = new XMLHttpRequest());
    request.open("POST", `/upload?${new URLSearchParams({ ...query, offset })}`);
    request.upload.onprogress = ({ loaded }) => {
      upload.bar.value = offset + loaded;
      if (upload.state === "sending") upload.note.textContent = `${sizeText(offset + loaded)} of ${sizeText(upload.file.size)}`;
    };
    request.send(upload.file.slice(offset, offset + Number(upload.place.chunk), "application/octet-stream"));
    return new Promise((answer) => {
      request.onload = () => answer(request.getResponseHeader("Content-Type").includes("json") ? JSON.parse(request.response) : { error: request.response });
      request.onerror = request.onabort = () => answer({ error: "The server does not answer, or the file cannot be read." });
    });
  }

  async function sendFile(upload) {
    const { file, name, place } = upload;
    const query = { path: place.path, file: name, size: file.size, id: Math.floor(Math.random() * 1e15) };
    setState(upload, "sending", sizeText(file.size));
    for (let offset = 0; offset < file.size || !offset; offset += Number(place.chunk)) {
      const { error } = await sendChunk(upload, query, offset);
      if (!error) continue;
      if (upload.state === "sending") setState(upload, "failed", error);
      upload.bar.value = 0;
      return post("/upload/cancel", new URLSearchParams({ id: query.id }));
    }
    upload.bar.value = upload.bar.max;
    setState(upload, "done", sizeText(file.size));
  }

  let isSending = false;
  async function sendWaiting() {
    paintUploads();
    if (isSending || !inState("waiting").length) return;
    isSending = true;
    for (let next; (next = inState("waiting")[0]); paintUploads()) await sendFile(next);
    isSending = false;
    if (one("#datasets") && uploads.length && uploads.length === inState("done").length) location.assign(onward.href);
    else refresh();
  }

  async function aim(some, fields) {
    const place = await post("/upload/begin", new URLSearchParams(fields));
    Object.assign(badName, { hidden: !place.error, textContent: place.error ?? "" });
    for (const upload of place.error ? [] : some.filter((each) => each.state === "unnamed")) setState(Object.assign(upload, { place }), "waiting", sizeText(upload.file.size));
    sendWaiting();
  }

  naming.onsubmit = (event) => {
    event.preventDefault();
    aim(inState("unnamed"), { name: nameField.value });
  };

  // What a drop on this element adds to: the card under it, or else the screen's own folder.
  const placeOf = (target) => (target.closest?.("[data-drop]") ?? one("main > [data-drop]"))?.dataset ?? {};

  function add(files, { drop, out = "" }, folder) {
    if (!files.length) return refuse("There is no file in that.");
    const some = files.map(enlist);
    if (drop) return aim(some, { path: drop, out });
    if (naming.hidden) nameField.value = (folder ?? files[0].file.name.replace(/\.[^.]*$/, "")).replace(/[^\p{L}\p{N}_ -]+/gu, " ").slice(0, 64).replace(/^[ -]+| +$/g, "");
    paintUploads();
    nameField.focus();
    nameField.select();
  }

  async function filesIn(entry, prefix) {
    if (entry.name.startsWith(".")) return [];
    if (entry.isFile) return [{ file: await new Promise((take, fail) => entry.file(take, fail)), name: prefix + entry.name }];
    const [reader, found] = [entry.createReader(), []];
    for (let some; (some = await new Promise((take, fail) => reader.readEntries(take, fail))).length; ) {
      for (const each of some) found.push(...(await filesIn(each, prefix === null ? "" : `${prefix}${entry.name}/`)));
    }
    return found;
  }

  const named = (files) => [...files].map((file) => ({ file, name: file.name }));
  document.addEventListener("change", ({ target }) => {
    if (!target.matches(".chooser input")) return;
    add(named(target.files), placeOf(target));
    target.value = "";
    typed.delete(target);
  });

  let isOwnDrag = false; // a picture from this page counts as a file too
  let leaving = null;
  const hasFiles = (event) => !isOwnDrag && event.dataTransfer.types.includes("Files");
  document.addEventListener("dragstart", () => (isOwnDrag = true));
  document.addEventListener("dragend", () => (isOwnDrag = false));
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    const { drop } = placeOf(event.target);
    Object.assign(veil, { hidden: false, textContent: drop ? `Drop to add to ${drop}` : "Drop to start a new dataset" });
    clearTimeout(leaving);
    leaving = setTimeout(() => (veil.hidden = true), 600); // dragleave also comes between two elements
  });
  document.addEventListener("drop", async (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    veil.hidden = true;
    const [place, plain] = [{ ...placeOf(event.target) }, named(event.dataTransfer.files)];
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    if (!entries.some((entry) => entry.isDirectory)) return add(plain, place);
    const isAlone = entries.length === 1; // a single folder gives its name, and its files lie at the top
    try {
      const files = (await Promise.all(entries.map((entry) => filesIn(entry, isAlone ? null : "")))).flat();
      add(files.sort((first, second) => first.name.localeCompare(second.name)), place, isAlone ? entries[0].name : null);
    } catch (error) {
      refuse(`The folder cannot be read: ${error.message}`);
    }
  });
  addEventListener("beforeunload", (event) => inState("waiting", "sending").length && event.preventDefault());
}
