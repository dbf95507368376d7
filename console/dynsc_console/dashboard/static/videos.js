// A list of video pairs, and two synchronized players for the selected pair.

import { createElement, fetchData } from "./live.js";

const PLAIN_FALLBACK_DELAY_MS = 1500, MAX_SYNC_ERROR_SECONDS = 0.12, EVENT_SEEK_OFFSET_SECONDS = 0.1;

const isTransientError = ({ status }) => !status || status >= 500;

class PairViewer {
  #section;
  #players;
  #listKey = null; // of the list that is shown or being fetched
  #selectedPair = null;
  #abortController = null;
  #needsVideoRetry = false;
  #isPlaying = !matchMedia("(prefers-reduced-motion)").matches;

  constructor(section) {
    this.#section = section;
    this.#players = [...section.querySelectorAll("video")];
    const [primary, secondary] = this.#players, slider = this.#find(".seek");
    primary.ontimeupdate = () => {
      slider.value = primary.currentTime / primary.duration || 0;
      if (Math.abs(secondary.currentTime - primary.currentTime) > MAX_SYNC_ERROR_SECONDS) secondary.currentTime = primary.currentTime;
    };
    slider.oninput = () => this.#pauseAt(slider.value * primary.duration || 0);
    this.#find(".play").onclick = () => this.#setPlaying(!this.#isPlaying);
    this.#find(".tracks").onchange = () => this.#loadVideos();
    section.addEventListener("change", () => this.#loadList());
    document.addEventListener("refreshed", () => {
      this.#loadList();
      if (this.#needsVideoRetry) this.#loadVideos();
    });
    this.#loadList();
  }

  #find(selector) {
    return this.#section.querySelector(selector);
  }

  #setNote(text) {
    this.#find(".note").textContent = text;
  }

  #setPlaying(isPlaying) {
    this.#isPlaying = isPlaying;
    this.#find(".play").textContent = isPlaying ? "Pause" : "Play";
    for (const player of this.#players) isPlaying && player.src ? player.play().catch(() => {}) : player.pause();
  }

  #pauseAt(seconds) {
    this.#setPlaying(false);
    for (const player of this.#players) player.currentTime = seconds;
  }

  // The list is fetched again when a <select> changes, or the stored files' version does.
  async #loadList() {
    const query = Object.fromEntries([...this.#section.querySelectorAll("select")].map(({ name, value }) => [name, value]));
    const version = this.#find(".version").textContent, listKey = JSON.stringify([query, version]);
    if (listKey === this.#listKey) return;
    this.#listKey = listKey;
    let pairs = [], error = null;
    try {
      if (version) pairs = await (await fetchData(this.#section.dataset.listUrl, query)).json();
    } catch (caught) {
      error = caught;
    }
    if (listKey !== this.#listKey) return;
    if (error && isTransientError(error)) this.#listKey = null;
    const message = this.#find(".empty-message");
    message.textContent = error ? `The videos can't be listed: ${error.message}` : message.dataset.text;
    message.hidden = pairs.length > 0;
    this.#find(".viewer").hidden = !pairs.length;
    this.#showList(pairs);
  }

  #showList(pairs) {
    const list = this.#find(".pair-list");
    const buttons = pairs.map((pair) => createElement(
      "button", { onclick: ({ currentTarget }) => this.#selectPair(pair, currentTarget) },
      createElement("span", {}, pair.prompt), createElement("small", {}, pair.summary),
    ));
    list.replaceChildren(...buttons);
    const selectedIndex = pairs.findIndex(({ key }) => key === this.#selectedPair?.key);
    if (selectedIndex >= 0) return buttons[selectedIndex].setAttribute("aria-current", "true");
    list.scrollTop = 0;
    pairs.length ? buttons[0].click() : this.#clearSelection();
  }

  #clearSelection() {
    this.#abortController?.abort();
    this.#selectedPair = null;
    this.#needsVideoRetry = false;
    this.#find("[aria-current]")?.removeAttribute("aria-current");
    for (const player of this.#players) {
      URL.revokeObjectURL(player.src);
      player.removeAttribute("src");
      player.load();
    }
  }

  #selectPair(pair, button) {
    this.#clearSelection();
    this.#selectedPair = pair;
    button.setAttribute("aria-current", "true");
    this.#find(".prompt").textContent = pair.prompt;
    pair.videos.forEach(({ title, outcome, problem, events }, index) => {
      this.#section.querySelectorAll("figcaption")[index].textContent = title;
      this.#section.querySelectorAll(".event-list")[index].replaceChildren(
        createElement("span", {}, outcome),
        createElement("span", { className: "danger" }, problem ?? ""),
        ...events.map(({ seconds, text }) => createElement("button", { onclick: () => this.#pauseAt(seconds + EVENT_SEEK_OFFSET_SECONDS) }, text)),
      );
    });
    this.#loadVideos();
  }

  #fetchVideos(tracks, signal) {
    return Promise.all(this.#selectedPair.videos.map(async ({ query }) => {
      const response = await fetchData(this.#section.dataset.videoUrl, { ...query, tracks }, signal);
      return { blob: await response.blob(), hasOtherEvents: response.headers.has("Dynsc-Events-Differ") };
    }));
  }

  #showVideos(files) {
    const seconds = this.#players[0].currentTime;
    this.#players.forEach((player, index) => {
      URL.revokeObjectURL(player.src);
      player.src = URL.createObjectURL(files[index].blob);
      player.currentTime = seconds;
    });
    this.#setPlaying(this.#isPlaying);
  }

  // Where drawing tracks needs scoring, which is slow on real footage, the plain videos play in the meantime.
  async #loadVideos() {
    this.#abortController?.abort();
    const { signal } = (this.#abortController = new AbortController());
    const reportError = (summary, error) => {
      if (signal.aborted) return;
      this.#needsVideoRetry ||= isTransientError(error);
      this.#setNote(`${summary}: ${error.message}`);
    };
    let hasTracks = false, plainPromise = null;
    const loadPlainVideos = () => (plainPromise ??= this.#fetchVideos(false, signal).then(
      (files) => hasTracks || this.#showVideos(files),
      (error) => reportError("The videos can't be shown", error),
    ));
    this.#needsVideoRetry = false;
    this.#setNote("");
    if (!this.#find(".tracks").checked) return loadPlainVideos();
    this.#setNote("Drawing the tracks…");
    const timer = "needsScoring" in this.#section.dataset && setTimeout(() => signal.aborted || loadPlainVideos(), PLAIN_FALLBACK_DELAY_MS);
    try {
      const files = await this.#fetchVideos(true, signal);
      hasTracks = true;
      this.#showVideos(files);
      this.#setNote(files.some((file) => file.hasOtherEvents) ? "The drawn events were found just now, and differ from the run's own, which are listed." : "");
    } catch (error) {
      reportError("No tracks are drawn", error);
      if (!signal.aborted) loadPlainVideos();
    } finally {
      clearTimeout(timer);
    }
  }
}

// Drawing tracks can load the scorer, so a viewer requests nothing until it is visible.
const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    visibilityObserver.unobserve(target);
    new PairViewer(target);
  }
});
for (const section of document.querySelectorAll("[data-list-url]")) visibilityObserver.observe(section);
