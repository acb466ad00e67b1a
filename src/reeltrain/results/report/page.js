// The page is complete without this script. It adds values under the pointer, and browsing of all samples.
"use strict";

const make = (name, properties = {}, ...children) => {
  const element = Object.assign(document.createElement(name), properties);
  element.append(...children);
  return element;
};
const dataOf = (element) => JSON.parse(element.querySelector(":scope > script").textContent);
const stepName = (step) => `Step ${step.toLocaleString("en")}`;

function showValuesUnderPointer(chart) {
  const plot = chart.querySelector(".plot");
  const { last, unit, lines } = dataOf(chart);
  const readout = make("output");
  const cursor = plot.appendChild(make("div", { className: "cursor", hidden: true }, readout));
  const nearest = (steps, step) =>
    steps.reduce((best, other, index) => (Math.abs(other - step) < Math.abs(steps[best] - step) ? index : best), 0);
  const everyStep = lines.flatMap(({ steps }) => steps);
  const place = (step) => (unit ? `${Number(step.toPrecision(3))} ${unit}` : step.toLocaleString("en"));
  plot.onpointermove = plot.onpointerdown = (event) => {
    const box = plot.getBoundingClientRect();
    const step = everyStep[nearest(everyStep, ((event.clientX - box.left) / box.width) * last)];
    const rows = lines.map(({ name, steps, values }) => {
      const index = nearest(steps, step);
      return `${name}: ${values[index]}` + (steps[index] === step ? "" : ` at ${place(steps[index])}`);
    });
    readout.textContent = [unit ? place(step) : stepName(step), ...rows].join("\n");
    cursor.style.left = `${(100 * step) / last}%`;
    cursor.classList.toggle("late", step > last / 2);
    cursor.hidden = false;
  };
  plot.onpointerleave = () => (cursor.hidden = true);
}

function browseSamples(gallery) {
  // A comparison has only `views`, each a set of rows that are in the page already.
  const { steps = [], overview = [], best, rows: pageSize, prompts = [], start, sound, views = [] } = dataOf(gallery);
  const rows = gallery.querySelector(".rows");
  // These hold the copies that travel with the page, so they are used again and never rebuilt.
  const carried = new Map([...rows.querySelectorAll("figure")].map((cell) => [cell.dataset.name, cell]));
  const view = { steps: overview, firstPrompt: 0, playing: !matchMedia("(prefers-reduced-motion: reduce)").matches };
  const inSight = new Set();
  const watcher = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) isIntersecting ? inSight.add(target) : inSight.delete(target);
    keepTime();
  });

  function watch(cell) {
    const media = cell.firstChild;
    const fit = () => {
      const width = media.videoWidth || media.naturalWidth;
      const ratio = width / (media.videoHeight || media.naturalHeight);
      media.classList.toggle("coarse", width <= 96);
      if (ratio > 1.4) cell.parentNode?.classList.add(ratio > 2.5 ? "wide" : "landscape");
    };
    const explain = () =>
      media.replaceWith(make("p", { className: "absent" }, `Cannot open samples/${cell.dataset.name} beside this page.`));
    media.onload = media.onloadedmetadata = fit;
    (media.lastChild ?? media).onerror = explain;
    if (media.tagName === "VIDEO") media.autoplay = false;
    fit();
  }

  function cellOf(prompt, step) {
    const suffix = ["mp4", "png"].find((kind) => prompt[kind].includes(step));
    if (!suffix) return [];
    const name = `step-${String(step).padStart(8, "0")}-${prompt.number}.${suffix}`;
    if (carried.has(name)) return [carried.get(name)];
    const src = `samples/${name}`;
    const media =
      suffix === "png"
        ? make("img", { src, alt: `Sample of step ${step}` })
        : make("video", { src, muted: true, loop: true, playsInline: true });
    const caption = make("figcaption", {}, step ? stepName(step) : start, step === best ? make("b", {}, "best") : "");
    const cell = make("figure", {}, media, caption);
    cell.dataset.name = name;
    return [cell];
  }

  function watchAll() {
    watcher.disconnect();
    inSight.clear();
    rows.querySelectorAll("figure").forEach(watch);
    for (const row of rows.children) watcher.observe(row);
  }

  function show(change) {
    Object.assign(view, change);
    // Browsers allow only so many players, and free a removed one late unless it is emptied.
    for (const video of rows.querySelectorAll("video[src]")) {
      video.removeAttribute("src");
      video.load();
    }
    const cards = prompts.slice(view.firstPrompt, view.firstPrompt + pageSize).map((prompt) => {
      const strip = make("div", { className: "strip" }, ...view.steps.flatMap((step) => cellOf(prompt, step)));
      return make("div", { className: "card prompt" }, make("h3", {}, prompt.title), strip);
    });
    rows.replaceChildren(...cards);
    watchAll();
  }

  // Only the rows in sight play, and the videos of a row show the same moment.
  function keepTime() {
    for (const row of rows.children) {
      const videos = [...row.querySelectorAll("video")].filter((video) => video.readyState);
      const plays = view.playing && inSight.has(row);
      for (const video of videos) {
        if (!plays) video.pause();
        // A browser that refuses to start by itself lets the reader do it.
        else if (video.paused) video.play().catch((error) => (video.controls = error.name === "NotAllowedError"));
        const { currentTime, duration } = videos[0];
        const gap = Math.abs(video.currentTime - currentTime);
        const drifted = Math.min(gap, duration - gap) > (plays ? 0.12 : 0.01);
        if (drifted && video.duration === duration && !video.seeking) video.currentTime = currentTime;
      }
    }
  }

  const controls = gallery.querySelector(".controls");
  if (rows.querySelector("video") || prompts.some((prompt) => prompt.mp4.length)) {
    const button = controls.appendChild(make("button", {}, view.playing ? "Pause" : "Play"));
    button.onclick = () => {
      view.playing = !view.playing;
      button.textContent = view.playing ? "Pause" : "Play";
      keepTime();
    };
  }
  if (sound) {
    controls.append(make("span", {}, "Click a video to hear it."));
    rows.onclick = ({ target }) => rows.querySelectorAll("video").forEach((one) => (one.muted = one !== target || !one.muted));
  }
  if (views.length > 1) {
    const select = controls.appendChild(make("select", { ariaLabel: "Samples" }));
    views.forEach((name, number) => select.add(new Option(name, number)));
    select.onchange = () => [...rows.children].forEach((row) => (row.hidden = row.dataset.view !== select.value));
  }
  if (prompts.length > pageSize) {
    const select = controls.appendChild(make("select", { ariaLabel: "Prompts" }));
    for (let first = 0; first < prompts.length; first += pageSize) {
      select.add(new Option(`Prompts ${first + 1} to ${Math.min(first + pageSize, prompts.length)}`, first));
    }
    select.onchange = () => show({ firstPrompt: Number(select.value) });
  }
  if (steps.length > overview.length) {
    const span = overview.length - 1;
    const slider = make("input", { type: "range", min: span, max: steps.length - 1, value: steps.length - 1 });
    const upTo = (last) => [steps[0], ...steps.slice(last - span + 1, last + 1)];
    const label = make("span", {}, `Browse all ${steps.length.toLocaleString("en")} steps`);
    slider.oninput = () => (label.textContent = `Up to step ${steps[slider.valueAsNumber].toLocaleString("en")}`);
    slider.onchange = () => show({ steps: upTo(slider.valueAsNumber) });
    controls.append(make("button", { onclick: () => show({ steps: overview }) }, "Overview"), make("label", {}, label, slider));
  }
  watchAll();
  setInterval(keepTime, 400);
}

document.querySelectorAll(".chart").forEach(showValuesUnderPointer);
document.querySelectorAll("#gallery").forEach(browseSamples);
