// A dataset's screen: the clips, and the large clip. The server draws them, and the address says what is open.
// What moves between two drawings (the selection, the playhead, a drag) is painted again after each.
{
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
  const isCalm = () => matchMedia("(prefers-reduced-motion: reduce)").matches;
  const pause = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

  // Each action waits until the one before it is on the screen, so that a quick key never hits the clip before.
  let actions = Promise.resolve();
  let waiting = 0;
  function queue(work) {
    waiting++;
    actions = actions.then(work).catch(reportError).finally(() => waiting--);
  }

  async function redraw() {
    for (drawn = null; await refresh(), drawn === null && lost.hidden; ) await pause(40);
  }

  async function act(route, fields) {
    const body = new URLSearchParams({ path: one("#dataset").dataset.dataset, ...fields });
    let reply;
    await inTurn(make("form"), async () => {
      reply = await post(route, body);
      if (reply.ask && (await ask(reply.ask, reply.yes))) {
        body.set("confirmed", "yes");
        reply = await post(route, body);
      }
      refuse(reply.error);
      player.isAhead = false;
      if (reply.clip && one(".large") && one(".large").dataset.key !== reply.clip) setQuery({ clip: reply.clip, stretch: null });
    });
    if (drawn === null) await redraw();
    if (!lost.hidden) paint(); // which takes back a drag that was not saved
    return reply;
  }

  function setQuery(values) {
    const address = new URL(location.href);
    for (const [name, value] of Object.entries(values)) value ? address.searchParams.set(name, value) : address.searchParams.delete(name);
    history.replaceState(null, "", address);
  }

  // Goes to another view of the dataset with no page load, so that uploads go on and the selection stays.
  async function go(link) {
    if (!link?.href) return;
    const [address, from] = [link.href, one(".large")?.dataset.key];
    document.activeElement.blur();
    await turn;
    const unsaved = all("#dataset textarea").find((each) => typed.has(each));
    if (unsaved) return unsaved.focus();
    preview(null);
    history.pushState(null, "", address);
    await redraw();
    const tile = one(`#clip-${from} .tile`);
    tile ? tile.focus() : scrollTo(0, 0);
  }
  addEventListener("popstate", () => one("#dataset") && queue(redraw));

  // The cards.
  const selected = new Set();
  let anchor = null; // where a range of selected cards begins
  const cards = () => all(".clip");
  const pageLink = (label) => all("#pages a").find((link) => link.textContent === label);

  function select(card, isRange) {
    const keys = cards().map((each) => each.dataset.key);
    const [from, to] = [keys.indexOf(anchor), keys.indexOf(card.dataset.key)];
    if (isRange && from >= 0) for (const key of keys.slice(Math.min(from, to), Math.max(from, to) + 1)) selected.add(key);
    else if (!selected.delete((anchor = card.dataset.key))) selected.add(anchor);
    paintSelection();
  }

  function paintSelection() {
    if (!one("#selection")) return;
    for (const card of cards()) one(".pick", card).checked = selected.has(card.dataset.key);
    one("#selection").hidden = !selected.size;
    one("#selection b").textContent = `${selected.size.toLocaleString("en")} selected`;
    one("#scope").textContent = selected.size ? `The ${counted(selected.size, "selected clip")}.` : one("#scope").dataset.all;
  }

  async function leaveOut(how, keys) {
    const place = cards().indexOf(document.activeElement.closest(".clip"));
    const reply = await act("/dataset/bulk", { how, keys: keys.join(" ") });
    if (place >= 0 && !document.activeElement.closest(".clip")) one(".tile", cards()[place] ?? cards().at(-1) ?? document.body)?.focus();
    return reply;
  }

  async function changeSelected(how) {
    if (!(await leaveOut(how, [...selected])).error) TOOLS.none();
  }

  // Returns the card that many places away, on the next page if need be.
  async function cardAt(card, distance) {
    const place = cards().indexOf(card) + distance;
    const link = pageLink(distance > 0 ? "Next" : "Previous");
    if (cards()[place] || !link) return cards()[clamp(place, 0, cards().length - 1)];
    await go(link);
    return card.isConnected ? card : cards().at(distance > 0 ? 0 : -1);
  }

  // Up and down go to the nearest card of the row there. Past the last row lies the next page.
  function distanceTo(card, key) {
    const way = /Left|Up/.test(key) ? -1 : 1;
    if (/Left|Right/.test(key)) return way;
    const ahead = way > 0 ? cards().slice(cards().indexOf(card) + 1) : cards().slice(0, cards().indexOf(card)).reverse();
    const row = ahead.filter((each) => each.offsetTop === ahead.find((other) => other.offsetTop !== card.offsetTop)?.offsetTop);
    const off = (each) => Math.abs(each.offsetLeft + each.offsetWidth / 2 - card.offsetLeft - card.offsetWidth / 2);
    return way * (1 + (row.length ? ahead.indexOf(row.sort((first, second) => off(first) - off(second))[0]) : ahead.length));
  }

  async function moveFocus(key, isSelecting) {
    const card = document.activeElement.closest(".clip");
    const next = card ? await cardAt(card, distanceTo(card, key)) : cards().find((each) => each.getBoundingClientRect().top > 0);
    if (!next) return;
    one(".tile", next).focus();
    if (!isSelecting || !card) return;
    selected.add((anchor = card.dataset.key));
    if (card.isConnected) select(next, true);
    else paintSelection(selected.add(next.dataset.key));
  }

  // What is typed on the way to the next caption belongs to that, and is no shortcut.
  let early = null;
  async function editCaption(clip) {
    const area = clip && one("textarea", clip);
    const text = early;
    early = null;
    if (!area) return;
    area.focus();
    area.setSelectionRange(area.value.length, area.value.length);
    if (text) document.execCommand("insertText", false, text);
  }

  async function nextCaption(clip) {
    document.activeElement.blur();
    if (clip.matches(".large")) await go(one("#next"));
    await editCaption(one(".large") ?? (await cardAt(clip, 1)));
  }

  // A browser has six connections, and a preview that is still being made holds one until its video lets go.
  function rest(video) {
    video.preload = "none";
    video.setAttribute("src", video.getAttribute("src"));
  }

  let hovering = null;
  function preview(tile) {
    clearTimeout(hovering);
    const own = tile && one("video", tile);
    for (const video of all(".tile video, .as-trained video")) if (video !== own && !video.paused) rest(video);
    if (own) hovering = setTimeout(() => own.play().catch(() => {}), 250); // its error event says why
  }
  for (const name of ["pointerover", "focusin"]) {
    document.addEventListener(name, ({ target }) => one("#dataset") && preview(target.closest?.(".clip .tile, .as-trained") ?? one(".clip .tile:focus")));
  }

  // The large clip. Frames are the file's own numbers, and `end` is the first that the clip lacks.
  const player = { video: null, key: null, at: 0, isAhead: false, isMuted: false, shape: "", isReady: false };
  const timeOf = (frame) => player.times?.[frame - player.first] ?? frame / player.fps;
  const shareOf = (frame) => (timeOf(frame) - timeOf(player.first)) / (timeOf(player.last) - timeOf(player.first));

  function frameAt(time) {
    if (!player.times) return Math.floor(time * player.fps + 1e-3);
    return player.first + Math.max(player.times.findLastIndex((each) => each <= time + 1e-4), 0);
  }

  function edgeAt(time) {
    const frame = frameAt(time);
    return frame < player.last && timeOf(frame + 1) - time < time - timeOf(frame) ? frame + 1 : frame;
  }

  function timecode(seconds) {
    const total = Math.round(seconds * 1000);
    const [minutes, rest] = [Math.floor(total / 60000), ((total % 60000) / 1000).toFixed(3).padStart(6, "0")];
    return `${minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}`}:${rest}`;
  }

  function seek(frame) {
    player.at = clamp(frame, player.first, player.last - 1);
    if (player.isReady) player.video.currentTime = (timeOf(player.at) + timeOf(player.at + 1)) / 2 - timeOf(player.first);
    paintPlayer();
  }

  function play() {
    if (player.at < player.start || player.at >= player.end - 1) seek(player.start);
    player.video.play().catch(() => {}); // a browser may want a click first, and the Play button stays
  }

  function follow(video) {
    if (video !== player.video || video.paused) return;
    if (!video.seeking && player.isReady) {
      const time = video.currentTime + timeOf(player.first);
      player.at = clamp(frameAt(time), player.first, player.last - 1);
      time >= timeOf(player.end) - 0.017 ? seek(player.start) : paintPlayer(); // before the next shot flashes
    }
    requestAnimationFrame(() => follow(video));
  }

  function stop() {
    if (player.video.paused) return;
    player.video.pause();
    seek(player.at);
  }

  function attach(video, isNewClip) {
    const plays = isNewClip && !isCalm();
    if (player.video) rest(player.video);
    Object.assign(player, { video, isReady: false, hasFailed: false });
    if (!video) return;
    video.onplay = () => follow(video);
    video.onpause = paintPlayer;
    video.onended = () => (seek(player.start), play());
    video.onloadeddata = () => {
      if (video !== player.video || player.isReady) return;
      player.isReady = true;
      seek(player.at);
      if (plays) play();
      const { ahead } = one(".large").dataset; // the server makes the next clip's preview meanwhile
      if (ahead) fetch(ahead, { method: "HEAD" }).catch(() => {});
    };
    // A clip that the arrow keys only pass needs no preview.
    setTimeout(() => video.isConnected && video.paused && Object.assign(video, { preload: "auto" }).load(), 150);
  }

  function readPlayer() {
    const facts = one(".viewer")?.dataset.facts;
    const [key, video] = [one(".large")?.dataset.key, one(".frame video")];
    const isNewClip = key !== player.key;
    if (facts && (isNewClip || !player.isAhead)) Object.assign(player, JSON.parse(facts), { isAhead: false });
    if (isNewClip) Object.assign(player, { key, at: player.start });
    if (video) player.at = clamp(player.at, player.first, player.last - 1);
    if (video !== player.video) attach(video, isNewClip);
    if (video && new URLSearchParams(location.search).get("clip") === key) setQuery({ stretch: `${player.first}-${player.last}` });
    if (isNewClip) one("#one [aria-current]")?.parentNode.scrollTo({ left: one("#one [aria-current]").offsetLeft - innerWidth / 2 });
  }

  function paintPlayer() {
    const viewer = one(".viewer[data-facts]");
    if (!viewer) return;
    const { video, crop, width, height, start, end, at } = player;
    const show = (field, value) => typed.has(field) || field.value === String(value) || (field.value = value);
    const shares = { left: crop.left / width, top: crop.top / height, width: crop.width / width, height: crop.height / height };
    for (const field of all("[data-crop]")) show(field, crop[field.dataset.crop]);
    one("#shape").value = player.shape;
    if (video) {
      Object.assign(shares, { start: shareOf(start), end: shareOf(end), at: (shareOf(at) + shareOf(at + 1)) / 2 });
      for (const mark of all("[data-mark]")) {
        const frame = player[mark.dataset.mark];
        Object.assign(mark, { ariaValueMin: player.first, ariaValueMax: player.last, ariaValueNow: frame, ariaValueText: timecode(timeOf(frame)) });
      }
      for (const field of all("[data-time]")) show(field, timecode(timeOf(player[field.dataset.time])));
      one(".now").textContent = timecode(timeOf(at));
      one(".lasts").textContent = `${(timeOf(end) - timeOf(start)).toFixed(2)} s, ${counted(end - start, "frame")}`;
      // A button whose text is replaced during a press gets no click.
      const label = (name, text) => all(`[data-do=${name}]`).forEach((each) => each.textContent === text || (each.textContent = text));
      label("play", video.paused ? "Play" : "Pause");
      label("mute", (video.muted = player.isMuted) ? "Unmute" : "Mute");
      one(".wait").hidden = player.isReady || player.hasFailed;
      if (player.isReady) viewer.style.setProperty("--strip", `url("${video.src}&strip=1")`);
    }
    for (const [name, share] of Object.entries(shares)) viewer.style.setProperty(`--${name}`, `${100 * share}%`);
  }

  const change = (how, fields) => act(`/clip/${how}`, { key: player.key, ...fields });

  function moveMark(name, frame) {
    if (name === "at") return seek(frame);
    player.isAhead = true;
    player[name] = name === "start" ? clamp(frame, player.first, player.end - 1) : clamp(frame, player.start + 1, player.last);
    seek(player[name] - (name === "end"));
  }

  function saveMark(name) {
    const fields = { key: player.key, [name]: player[name] };
    if (name !== "at" && player.isAhead) queue(() => change("trim", fields));
  }

  const ratioOf = (shape) => (shape ? shape.split(":").reduce((across, down) => across / down) : null);

  // Returns the box with the sides that `grip` names moved. With a ratio, the other sides follow.
  function dragged(box, grip, across, down) {
    const { width, height } = player;
    if (grip === "move") return { ...box, left: clamp(box.left + across, 0, width - box.width), top: clamp(box.top + down, 0, height - box.height) };
    const sides = [["w", "e", box.left, box.width, width, across], ["n", "s", box.top, box.height, height, down]];
    const [x, y] = sides.map(([low, high, from, size, whole, moved]) => {
      const way = grip.includes(high) - grip.includes(low);
      const room = way > 0 ? whole - from : way < 0 ? from + size : whole;
      const place = (now) => (way > 0 ? from : way < 0 ? from + size - now : clamp(Math.round(from + (size - now) / 2), 0, whole - now));
      return { way, room, place, size: clamp(size + way * moved, Math.min(16, room), room) };
    });
    const ratio = ratioOf(player.shape);
    if (ratio) {
      const wanted = !x.way ? y.size * ratio : !y.way ? x.size : (x.size + y.size * ratio) / 2;
      x.size = Math.max(Math.floor(Math.min(wanted, x.room, y.room * ratio) + 1e-6), 1);
      y.size = clamp(Math.round(x.size / ratio), 1, y.room);
    }
    return { left: x.place(x.size), top: y.place(y.size), width: x.size, height: y.size };
  }

  // Returns the largest box of this shape around the crop's centre.
  function shaped(ratio) {
    const { crop } = player;
    const width = Math.max(Math.floor(Math.min(crop.width, crop.height * ratio) + 1e-6), 1);
    const height = clamp(Math.round(width / ratio), 1, crop.height);
    return { left: crop.left + ((crop.width - width) >> 1), top: crop.top + ((crop.height - height) >> 1), width, height };
  }

  // A crop that is moved past the frame's edge gets smaller.
  function withSide(name, value) {
    const [box, size] = [{ ...player.crop, [name]: value }, { left: "width", top: "height" }[name]];
    return size ? { ...box, [size]: clamp(player[size] - value, 0, box[size]) } : box;
  }

  function drag(event, element, move, finish) {
    event.preventDefault();
    element.setPointerCapture(event.pointerId);
    element.onpointermove = move;
    element.onlostpointercapture = () => {
      element.onpointermove = element.onlostpointercapture = null;
      finish();
    };
  }

  document.addEventListener("pointerdown", (event) => {
    const { target, clientX, clientY } = event;
    for (const menu of all(".menu[open]")) if (!target.closest("#ask, #selection, .pick") && !menu.contains(target)) menu.open = false;
    const [timeline, grip] = [target.closest(".timeline"), target.dataset.grip];
    if (event.button || !(timeline || grip)) return;
    document.activeElement.blur();
    if (timeline) {
      const [name, area] = [target.dataset.mark ?? "at", timeline.getBoundingClientRect()];
      const seconds = (pixels) => (pixels / area.width) * (timeOf(player.last) - timeOf(player.first));
      const from = name === "at" ? timeOf(player.first) + seconds(clientX - area.left) : timeOf(player[name]);
      const move = (now) => moveMark(name, (name === "at" ? frameAt : edgeAt)(from + seconds(now.clientX - clientX)));
      stop();
      if (name === "at") move(event);
      else target.focus({ focusVisible: false });
      return drag(event, timeline, move, () => saveMark(name));
    }
    const [box, scale] = [player.crop, player.width / one(".frame").getBoundingClientRect().width];
    let hasMoved = false;
    const move = (now) => {
      const [across, down] = [now.clientX - clientX, now.clientY - clientY];
      if (!(hasMoved ||= Math.hypot(across, down) > 3)) return;
      player.isAhead = true;
      paintPlayer((player.crop = dragged(box, grip, Math.round(across * scale), Math.round(down * scale))));
    };
    drag(event, target, move, () => {
      const fields = { key: player.key, ...player.crop };
      queue(() => (hasMoved ? change("crop", fields) : grip === "move" && TOOLS.play()));
    });
  });

  document.addEventListener("change", ({ target }) => {
    const { key } = player;
    const { value, dataset: { time, crop } } = target;
    if (!(time || crop || target.id === "shape")) return;
    typed.delete(target);
    if (crop) return queue(() => change("crop", { key, ...withSide(crop, Number(value)) }));
    if (!time) return (player.shape = value) && queue(() => change("crop", shaped(ratioOf(value))));
    const text = value.trim().replace(",", ".");
    const seconds = text.split(":").reduce((sum, part) => 60 * sum + Number(part), 0);
    if (/^(\d+:){0,2}\d*\.?\d+$/.test(text)) return queue(() => change("trim", { key, [time]: player.times ? edgeAt(seconds) : Math.round(seconds * player.fps) }));
    refuse(`"${value}" is not a time. Give seconds, or minutes and seconds such as 1:02.5.`);
    paintPlayer();
  });

  const TOOLS = {
    undo: () => act("/dataset/undo"),
    redo: () => act("/dataset/redo"),
    toggle: (clip) => clip && leaveOut(clip.matches(".out") ? "restore" : "drop", [clip.dataset.key]),
    drop: () => changeSelected("drop"),
    restore: () => changeSelected("restore"),
    many: () => ((one("#many").open = true), one("#many select").focus()),
    all: () => paintSelection(cards().forEach((card) => selected.add(card.dataset.key))),
    none: () => paintSelection(selected.clear()),
    play: () => player.video && (player.video.paused ? play() : stop()),
    mute: () => paintPlayer((player.isMuted = !player.isMuted)),
    in: () => change("trim", { start: player.at }),
    out: () => change("trim", { end: player.at + 1 }),
    split: () => change("split", { at: player.at }),
    join: () => change("join"),
    uncrop: () => ((player.shape = ""), change("crop", { width: player.width, height: player.height })),
  };

  // It listens before ui.js, which would load a link's page.
  addEventListener("click", (event) => {
    const { target, shiftKey, ctrlKey, metaKey, detail } = event;
    if (!target.closest?.("#dataset")) return;
    const [tool, card, link] = [target.closest("[data-do]"), target.closest(".clip"), target.closest(".tile, #close, #previous, #next, #pages a")];
    if (tool) {
      // The second click of a double click would hit whatever has moved under the pointer.
      if (detail < 2 || /^(undo|redo|play|mute)$/.test(tool.dataset.do)) queue(() => TOOLS[tool.dataset.do](tool.closest("[data-key]")));
      if (detail) tool.blur(); // so that Space plays, and does not press it again
    } else if (target.matches(".pick")) {
      select(card, shiftKey);
      one(".tile", card).focus({ preventScroll: true });
    } else if (link && (card || !(ctrlKey || metaKey || shiftKey))) {
      event.preventDefault();
      event.stopPropagation();
      if (card && detail && (shiftKey || ctrlKey || metaKey || selected.size)) select(card, shiftKey);
      else if (detail < 2 || !card) queue(() => go(link.id ? document.getElementById(link.id) : link));
    }
  }, true);

  function largeKey({ key, shiftKey, target }) {
    const frames = { ArrowLeft: -1, ArrowRight: 1 }[key] * (shiftKey ? 10 : 1);
    const mark = target.dataset.mark ?? "at";
    const link = { ArrowUp: "#previous", ArrowDown: "#next", Escape: "#close" }[key];
    const tool = { " ": "play", i: "in", o: "out", s: "split", j: "join", m: "mute" }[key.toLowerCase()];
    if (link) return () => go(one(link));
    if (frames) return () => player.video && (stop(), moveMark(mark, player[mark] + frames));
    return tool && (() => player.video && TOOLS[tool]());
  }

  function cardKey({ key, shiftKey, target }) {
    const card = () => document.activeElement.closest(".clip");
    if (key.startsWith("Arrow") && (target.closest(".clip") || /Left|Right/.test(key))) return () => moveFocus(key, shiftKey);
    if (key === " " && card()) return () => card() && select(card(), shiftKey);
    if (key === "Enter" && target.matches(".tile")) return () => go(card() && one(".tile", card()));
    return key === "Escape" && TOOLS.none;
  }

  function actionOf(event) {
    const { key, target, shiftKey } = event;
    const [isCommand, letter] = [event.ctrlKey || event.metaKey, key.toLowerCase()];
    const clip = () => one(".large") ?? document.activeElement.closest(".clip");
    const own = target.closest("[data-key]");
    if (key === "Escape" && one(".menu[open]")) return () => all(".menu").forEach((menu) => (menu.open = false));
    if (target.matches("textarea") && key === "Enter" && isCommand) return (early = ""), () => nextCaption(own);
    if (target.matches("textarea, select, input:not(.pick)")) return key === "Escape" && own && (() => (target.blur(), one(".tile", own)?.focus()));
    if (event.altKey || target.closest(".menu") || (key === " " && target.matches("button, summary"))) return null;
    if (isCommand && (letter === "z" || letter === "y")) return letter === "y" || shiftKey ? TOOLS.redo : TOOLS.undo;
    if (isCommand) return letter === "a" && cards().length && TOOLS.all;
    if (letter === "c" && clip()) return (early = ""), () => editCaption(clip());
    if (key === "Delete" || key === "Backspace") {
      const isAllOut = () => cards().every((card) => card.matches(".out") || !selected.has(card.dataset.key));
      return () => (selected.size && !one(".large") ? changeSelected(isAllOut() ? "restore" : "drop") : TOOLS.toggle(clip()));
    }
    return one(".large") || (waiting && !cards().length) ? largeKey(event) : cardKey(event);
  }

  document.addEventListener("keydown", (event) => {
    if (!one("#tools") || event.isComposing || event.target.closest("dialog, #uploads")) return;
    if (early !== null) {
      if (event.key.length === 1 && !event.ctrlKey && !event.metaKey) early += event.key;
      return event.preventDefault();
    }
    const action = actionOf(event);
    if (!action) return;
    event.preventDefault();
    if (!event.repeat || early !== null || (!waiting && /^Arrow|z/.test(event.key))) queue(action);
  });
  // A held arrow key on an end of the clip is one change.
  document.addEventListener("keyup", ({ key, target }) => {
    if (target.dataset?.mark && /^Arrow(Left|Right)/.test(key)) queue(() => saveMark(target.dataset.mark));
  });
  document.addEventListener("formdata", ({ target, formData }) => {
    if (target.id !== "bulk") return;
    formData.set("keys", [...selected].join(" "));
    if (formData.get("how") !== "replace") formData.delete("old"); // a field that is hidden may still hold text
    if (/drop|restore/.test(formData.get("how"))) formData.delete("new");
  });

  const grow = (area) => (area.parentNode.dataset.text = area.value);
  document.addEventListener("input", ({ target }) => target.matches(".grows textarea") && grow(target));

  // A file that cannot be decoded says why, in place of a broken picture.
  const failures = new Map();
  async function explain(media) {
    if (!media.closest?.(".tile, .frame, .mosaic")) return;
    if (media === player.video) player.hasFailed = true;
    if (!failures.has(media.src)) {
      const answer = await fetch(media.src).then((response) => response.text(), () => null);
      const reason = answer && one("main .error", new DOMParser().parseFromString(answer.slice(0, 1e5), "text/html"));
      failures.set(media.src, reason?.textContent ?? (answer ? "This browser cannot play H.264." : "The server does not answer."));
    }
    paint();
  }
  document.addEventListener("error", ({ target }) => explain(target), true);
  document.addEventListener("load", ({ target }) => failures.delete(target.src) && redraw(), true);

  function paint() {
    for (const media of failures.size ? all(":is(.tile, .frame, .mosaic) > :is(img, video)") : []) {
      if (!failures.has(media.src)) continue;
      if (media.closest("a.folder")) media.hidden = true; // its folder's screen says why
      else media.parentNode.dataset.failed = failures.get(media.src).replace(`${one("footer").textContent}/`, "");
    }
    all(".grows textarea").forEach(grow);
    paintSelection();
    readPlayer();
    paintPlayer();
  }
  document.addEventListener("drawn", paint);
  addEventListener("pageshow", paint);
  for (const picture of all("img")) if (picture.complete && picture.currentSrc && !picture.naturalWidth) explain(picture);
  paint();
}
