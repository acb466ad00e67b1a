// New run, a recipe, Runs, Results and the picking of pairs.
{
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const onDrawn = (work) => {
    work();
    document.addEventListener("drawn", work);
  };

  // Players. Only those in sight load and play, and those of one card show the same moment.
  const startsPlaying = !matchMedia("(prefers-reduced-motion: reduce)").matches;
  const inSight = new Set();
  const watcher = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) isIntersecting ? inSight.add(target) : inSight.delete(target);
    keepTime();
  });
  const known = new Set();
  const isPlaying = (deck) => "playing" in deck.dataset;

  function run(video, plays) {
    if (!inSight.has(video) || document.hidden) return video.pause();
    if (video.preload === "none") video.preload = "auto";
    if (!plays) video.pause();
    else if (video.paused) video.play().catch(() => {}); // a pause cuts it short, and an error has its own event
  }

  // A seek takes time and so leaves a gap of its own. A small gap is closed by playing faster or slower.
  function follow(video, { currentTime, duration }, plays) {
    if (video.seeking || Math.abs(video.duration - duration) > 0.01) return;
    const apart = currentTime - video.currentTime;
    const gap = plays ? apart - duration * Math.round(apart / duration) : apart;
    if (Math.abs(gap) > (plays ? 0.4 : 0.005)) video.currentTime = currentTime;
    else video.playbackRate = Math.abs(gap) < 0.02 ? 1 : 1 + Math.max(-0.5, Math.min(0.5, 2 * gap));
  }

  function keepTime() {
    for (const deck of all(".deck")) {
      const videos = all("video", deck.closest(".together"));
      for (const video of videos) run(video, isPlaying(deck));
      const ready = videos.filter((video) => inSight.has(video) && video.readyState);
      if (!ready.length) continue;
      const [leader, ...others] = ready;
      const scrubber = deck.querySelector("[type=range]");
      leader.playbackRate = 1;
      if (isPlaying(deck)) {
        deck.moment = leader.currentTime;
        scrubber.value = (scrubber.max * leader.currentTime) / leader.duration;
      }
      const clock = { currentTime: deck.moment, duration: leader.duration };
      for (const video of isPlaying(deck) ? others : ready) follow(video, clock, isPlaying(deck));
    }
    for (const video of all("video.sample:not(.together *)")) run(video, startsPlaying || video.closest(".card").matches(":hover"));
  }

  onDrawn(() => {
    for (const deck of all(".deck").filter((each) => !typed.has(each))) {
      typed.add(deck); // so the server's drawing leaves it alone
      deck.moment = 0;
      deck.toggleAttribute("data-playing", startsPlaying);
    }
    for (const video of [...known].filter((each) => !each.isConnected)) {
      [known, inSight].forEach((set) => set.delete(video));
      watcher.unobserve(video);
      video.removeAttribute("src"); // or the browser frees its decoder late
      video.load();
    }
    for (const video of all("video.sample").filter((each) => !known.has(each))) {
      known.add(video);
      watcher.observe(video);
    }
  });
  setInterval(keepTime, 150);

  document.addEventListener("input", ({ target }) => {
    const deck = target.closest(".deck");
    if (!deck) return;
    typed.delete(target); // nothing here is to be saved
    if (target.type !== "range") return;
    const first = all("video", deck.closest(".together")).find((video) => video.readyState);
    deck.moment = ((first?.duration ?? 0) * Math.min(target.value, target.max - 1)) / target.max;
    deck.removeAttribute("data-playing");
    keepTime();
  });

  function hear(video) {
    for (const each of known) each.muted = each !== video;
  }
  document.addEventListener("click", ({ target }) => {
    target.closest(".toggle")?.closest(".deck").toggleAttribute("data-playing");
    if (target.matches(".together figure video")) hear(target.muted ? target : null);
  });
  document.addEventListener("dblclick", ({ target }) => {
    if (target.matches("figure .sample")) document.fullscreenElement ? document.exitFullscreen() : target.requestFullscreen();
  });
  document.addEventListener("pointerover", ({ target }) => {
    if (document.querySelector("#judging")) hear(document.querySelector(".deck :checked") && target.closest(".rival video"));
  });
  document.addEventListener("error", ({ target }) => {
    if (target.matches?.(".sample")) target.replaceWith(make("div", { className: "gap" }, "This browser cannot show it"));
  }, true);

  // A key presses the button that names it. Holding the key down is one press.
  document.addEventListener("keydown", (event) => {
    const isBusy = event.target.closest("dialog, textarea, select, input:not([type=checkbox])");
    if (isBusy || event.ctrlKey || event.metaKey || event.altKey || !document.querySelector("#duel")) return;
    const button = all("#duel [aria-keyshortcuts]").find((each) => each.getAttribute("aria-keyshortcuts") === event.key);
    if (!button) return;
    event.preventDefault();
    if (!event.repeat && !button.disabled) button.form.requestSubmit();
  });

  // New run. `data-goal="a b"` shows an element only while the radio group `goal` has one of those values.
  function showChoices() {
    const form = document.querySelector("form#start");
    for (const name of form ? ["goal", "task", "data", "model"] : []) {
      const radios = all(`[name=${name}]`, form);
      const shown = radios.filter((radio) => !radio.parentNode.hidden);
      if (!shown.some((radio) => radio.checked)) shown[0].checked = true;
      radios.forEach((radio) => typed.add(radio));
      const value = (group) => form.elements[group].value;
      for (const part of all("[data-goal], [data-task], [data-data], [data-model]", form)) {
        part.hidden = Object.entries(part.dataset).some(([group, values]) => !values.split(" ").includes(value(group)));
      }
    }
  }
  onDrawn(showChoices);
  document.addEventListener("change", showChoices);

  // A recipe is planned once it has been left alone for a moment.
  let planned;
  let planning;
  onDrawn(() => {
    const form = document.querySelector("#unasked");
    if (form?.dataset.unasked === planned) return;
    planned = form?.dataset.unasked;
    clearTimeout(planning);
    if (form) planning = setTimeout(() => form.isConnected && form.requestSubmit(), 800);
  });
  document.addEventListener("input", ({ target }) => {
    if (target.matches(".source textarea")) target.rows = target.value.split("\n").length + 1;
  });

  // A search follows each key, and stays in the address.
  for (const name of ["input", "submit"]) {
    document.addEventListener(name, (event) => {
      const form = event.target.closest("form[data-live]");
      if (!form) return;
      event.preventDefault();
      history.replaceState(null, "", `?${bodyOf(form)}`);
      refresh();
    });
  }
}
