"use strict";

const VIDEOS_PER_PAGE = 24;
const MAX_SKEW_SECONDS = 0.1;
const EVENT_DISPLAY_SECONDS = 0.6;
// Seeking to a frame's exact timestamp can show the previous frame.
const SEEK_OFFSET_SECONDS = 0.005;

const getElement = (id) => document.getElementById(id);
const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
const toPercent = (fraction) => `${100 * fraction}%`;
const data = JSON.parse(getElement("data").textContent);
const embeddedNames = new Set(data.embedded);
const pageSize = Math.max(1, Math.floor(VIDEOS_PER_PAGE / Math.max(data.models.length, 2)));
let pageIndex = 0;
let players = [];

/** Returns a preview's URL. An embedded one may come later in the file than the parser has got. */
async function getPreviewUrl(name) {
  if (!embeddedNames.has(name)) return `${data.previewDirectory}/${name}`;
  while (document.readyState === "loading" && !getElement(name)?.nextSibling) {
    await new Promise((resolve) => setTimeout(resolve, 50));
  }
  const bytes = Uint8Array.from(atob(getElement(name)?.textContent ?? ""), (each) => each.charCodeAt(0));
  return URL.createObjectURL(new Blob([bytes], { type: "video/mp4" }));
}

/** Plays the videos of one prompt in step. */
class GroupPlayer {
  constructor(group, section) {
    this.section = section;
    this.seconds = 0;
    this.isPlaying = false;
    this.videos = [];
    this.events = [];
    this.element = cloneTemplate("group-template");
    this.element.style.setProperty("--aspect", section.aspect);
    this.element.style.setProperty("--tile-count", group.videos.length);
    this.select(".prompt").textContent = group.title;
    this.select(".scenario").textContent = group.scenario ?? "";
    this.select(".scrubber").max = section.duration;
    this.select(".scrubber").oninput = ({ target }) => this.seekTo(target.valueAsNumber);
    this.select(".play").onclick = () => this.setPlaying(!this.isPlaying);
    this.select(".tiles").append(...group.videos.map((video, index) => this.createTile(video, data.models[index])));
    this.select(".play").disabled = this.videos.length === 0;
    this.drawState();
  }

  select(selector) {
    return this.element.querySelector(selector);
  }

  createTile(video, model) {
    const tile = cloneTemplate("tile-template");
    const [screen, timeline] = tile.querySelectorAll(".screen, .timeline");
    tile.style.setProperty("--color", model.color);
    tile.title = video.name;
    tile.querySelector(".model").textContent = model.name;
    if (video.reward === null) {
      screen.textContent = video.note;
      screen.classList.add("danger", "wrap");
      timeline.hidden = true;
      return tile;
    }
    tile.querySelector(".reward").textContent = `reward ${video.reward.toFixed(3)}`;
    tile.querySelector(".note").textContent = video.note ?? "";
    if (video.preview) screen.append(this.createVideo(video.preview));
    else screen.textContent = "A saved score has no video.";
    timeline.onclick = (click) => {
      if (click.target === timeline) this.seekTo((click.offsetX / timeline.clientWidth) * this.section.duration);
    };
    for (const event of video.events) {
      const marker = timeline.appendChild(document.createElement("button"));
      marker.className = "event";
      marker.style.left = toPercent(event.seconds / this.section.duration);
      marker.title = marker.ariaLabel = `${event.text}, at ${event.seconds.toFixed(2)} s`;
      marker.onclick = () => {
        this.setPlaying(false);
        this.seekTo(event.seconds + SEEK_OFFSET_SECONDS);
      };
      const box = document.createElement("div");
      if (event.box && video.preview) {
        const [left, top, right, bottom] = event.box;
        box.className = "event-box";
        box.style.inset = [top, 1 - right, 1 - bottom, left].map(toPercent).join(" ");
        screen.append(box);
      }
      this.events.push({ ...event, box, tile });
    }
    return tile;
  }

  createVideo(name) {
    const video = Object.assign(document.createElement("video"), { muted: true, playsInline: true, preload: "auto" });
    video.onclick = () => this.setPlaying(!this.isPlaying);
    video.onloadedmetadata = () => {
      video.currentTime = this.seconds;
    };
    video.onerror = () => {
      this.videos = this.videos.filter((each) => each !== video);
      video.parentElement.textContent = embeddedNames.has(name)
        ? "This browser can't play the video."
        : `This video is in the ${data.previewDirectory} directory, which is not next to this file.`;
    };
    getPreviewUrl(name).then((url) => {
      if (this.videos.includes(video)) video.src = url;
      else URL.revokeObjectURL(url);
    });
    this.videos.push(video);
    return video;
  }

  setPlaying(isPlaying) {
    if (isPlaying) players.filter((each) => each.isPlaying).forEach((each) => each.setPlaying(false));
    this.isPlaying = isPlaying;
    this.select(".play").textContent = isPlaying ? "Pause" : "Play";
    cancelAnimationFrame(this.frameRequest);
    if (isPlaying) this.synchronizeVideos();
    else {
      this.videos.forEach((video) => video.pause());
      this.seekTo(this.seconds);
    }
  }

  seekTo(seconds) {
    this.seconds = seconds;
    this.videos.forEach((video) => (video.currentTime = seconds));
    this.drawState();
  }

  /** The first video is the clock. All of them wait while one is loading or seeking. */
  synchronizeVideos() {
    const [leader, ...followers] = this.videos;
    if (!leader) return this.setPlaying(false);
    if (this.videos.some((video) => video.seeking || video.readyState < video.HAVE_CURRENT_DATA)) {
      this.videos.forEach((video) => video.pause());
    } else if (this.videos.some((video) => video.ended)) {
      this.seekTo(0);
    } else {
      this.seconds = leader.currentTime;
      // play() rejects if a pause interrupts it, and the next frame retries.
      this.videos.filter((video) => video.paused).forEach((video) => video.play().catch(() => {}));
      for (const video of followers) {
        if (Math.abs(video.currentTime - this.seconds) > MAX_SKEW_SECONDS) video.currentTime = this.seconds;
      }
      this.drawState();
    }
    this.frameRequest = requestAnimationFrame(() => this.synchronizeVideos());
  }

  drawState() {
    this.element.style.setProperty("--playhead", toPercent(this.seconds / this.section.duration));
    this.select(".scrubber").value = this.seconds;
    this.select(".time").textContent = `${this.seconds.toFixed(2)} s`;
    for (const { seconds, span, box } of this.events) {
      box.hidden = this.seconds < span[0] || this.seconds >= Math.max(span[1], seconds + EVENT_DISPLAY_SECONDS);
    }
    for (const tile of this.element.querySelectorAll("figure")) {
      const active = this.events.filter((event) => event.tile === tile && !event.box.hidden);
      tile.querySelector(".active-events").textContent = active.map((event) => event.text).join("; ");
    }
  }

  releaseVideos() {
    cancelAnimationFrame(this.frameRequest);
    for (const video of this.videos.splice(0)) {
      URL.revokeObjectURL(video.src);
      video.onerror = null;
      video.removeAttribute("src");
      video.load();
    }
  }
}

/** The sort orders. Each `getKey` takes a group's rewards, with NaN for an unscored video. */
const orders = [
  { title: "Worst first", getKey: (rewards) => Math.min(...rewards.filter(Number.isFinite)) },
  ...data.models.map(({ name }, index) => ({ title: `Worst of ${name}`, getKey: (rewards) => rewards[index] })),
  ...data.models
    .map(({ name }, index) => ({
      title: `Largest regression of ${name}`,
      getKey: (rewards) => rewards[index] - rewards[data.baseline],
    }))
    .filter((_, index) => index !== data.baseline),
];

function renderGroups() {
  const section = data.sections[getElement("length").value];
  const [scenario, query] = [getElement("scenario").value, getElement("search").value.toLowerCase()];
  const computeKey = (group) => {
    const key = orders[getElement("order").selectedIndex].getKey(group.videos.map((video) => video.reward ?? NaN));
    return Number.isFinite(key) ? key : Number.MAX_VALUE;
  };
  const groups = section.groups
    .filter((group) => !scenario || group.scenario === scenario)
    .filter((group) => [group.title, ...group.videos.map(({ name }) => name)].join("\n").toLowerCase().includes(query))
    .sort((first, second) => computeKey(first) - computeKey(second));
  const start = pageIndex * pageSize;
  const end = Math.min(start + pageSize, groups.length);
  players.forEach((player) => player.releaseVideos());
  players = groups.slice(start, end).map((group) => new GroupPlayer(group, section));
  getElement("groups").replaceChildren(...players.map((player) => player.element));
  for (const pager of document.querySelectorAll(".pager")) {
    pager.querySelector(".position").textContent = end ? `${start + 1} to ${end} of ${groups.length}` : "No matches";
    pager.querySelector(".previous").disabled = start === 0;
    pager.querySelector(".next").disabled = end === groups.length;
  }
}

function applyFilters() {
  const sections = [...document.querySelectorAll("section[data-length]")];
  const selected = sections[getElement("length").value];
  const bodies = [...selected.querySelectorAll("tbody[data-scenario]")];
  const scenarios = [...new Set(bodies.map((body) => body.dataset.scenario))];
  const select = getElement("scenario");
  const scenario = scenarios.includes(select.value) ? select.value : "";
  if (scenarios.join("\n") !== [...select.options].map(({ value }) => value).join("\n") || !select.length) {
    select.replaceChildren(...scenarios.map((name) => new Option(name || "all", name)));
  }
  select.value = scenario;
  select.parentElement.hidden = scenarios.length === 1;
  sections.forEach((section) => (section.hidden = section !== selected));
  bodies.forEach((body) => (body.hidden = body.dataset.scenario !== scenario));
  pageIndex = 0;
  renderGroups();
}

getElement("order").append(...orders.map(({ title }) => new Option(title)));
for (const id of ["length", "scenario", "order", "search"]) getElement(id).oninput = applyFilters;
for (const button of document.querySelectorAll(".pager button")) {
  button.onclick = () => {
    pageIndex += button.matches(".next") ? 1 : -1;
    renderGroups();
    getElement("videos").scrollIntoView();
  };
}
applyFilters();
