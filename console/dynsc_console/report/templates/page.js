// Seeking and subject selection in each video's section.

const SEEK_OFFSET_SECONDS = 0.002; // inside the frame, so that rounding never shows the previous one
const BOX_HOLD_SECONDS = 0.6; // as long as the video marks a disappearance

function initializeSection(section) {
  const video = section.querySelector("video"), highlight = section.querySelector(".highlight");
  const duration = Number(section.dataset.seconds), frameTimes = JSON.parse(section.dataset.frameTimes);
  let selectedPath = null; // [seconds, left, top, right, bottom] rows, as fractions of the frame

  function updateHighlight() {
    const seconds = video.currentTime;
    const isInRange = selectedPath && selectedPath[0][0] <= seconds && seconds <= selectedPath.at(-1)[0] + BOX_HOLD_SECONDS;
    highlight.hidden = !isInRange || !video.videoWidth;
    if (highlight.hidden) return;
    const scale = Math.min(video.clientWidth / video.videoWidth, video.clientHeight / video.videoHeight);
    const [, left, top, right, bottom] = selectedPath.findLast(([time]) => time <= seconds);
    const width = scale * video.videoWidth, height = scale * video.videoHeight;
    Object.assign(highlight.style, {
      left: `${(video.clientWidth - width) / 2 + left * width}px`,
      top: `${(video.clientHeight - height) / 2 + top * height}px`,
      width: `${(right - left) * width}px`,
      height: `${(bottom - top) * height}px`,
    });
  }

  function updatePlayhead() {
    section.style.setProperty("--playhead", `${Math.min(100 * video.currentTime / duration, 100)}%`);
    for (const slider of section.querySelectorAll("[role=slider]")) slider.ariaValueNow = video.currentTime.toFixed(2);
    updateHighlight();
    if (!video.paused) requestAnimationFrame(updatePlayhead);
  }

  // Pass null to clear the selection.
  function selectSubject(trackId) {
    for (const element of section.querySelectorAll("[data-track]")) {
      element.classList.toggle("selected", element.dataset.track === trackId);
    }
    section.classList.toggle("has-selection", trackId !== null);
    const row = section.querySelector(".selected[data-path]");
    selectedPath = row && JSON.parse(row.dataset.path);
    updateHighlight();
  }

  // The video can have fewer frames than were tracked, and marks an event only from the next of its own.
  function findFrameIndex(seconds) {
    const index = frameTimes.findIndex((time) => time >= seconds - 0.001);
    return index < 0 ? frameTimes.length - 1 : index;
  }

  function seekToFrame(index) {
    video.pause();
    if (video.readyState === HTMLMediaElement.HAVE_NOTHING && video.preload === "none") {
      video.preload = "auto";
      video.load();
    }
    video.currentTime = frameTimes[Math.max(0, Math.min(index, frameTimes.length - 1))] + SEEK_OFFSET_SECONDS;
    video.scrollIntoView({ block: "nearest", behavior: "smooth" });
  }

  const getTrackId = (element) => element.closest("[data-track]")?.dataset.track ?? null;

  section.addEventListener("click", ({ target, clientX }) => {
    const button = target.closest("[data-seek]"), bounds = target.closest(".timeline")?.getBoundingClientRect();
    if (button) seekToFrame(findFrameIndex(Number(button.dataset.seek)));
    else if (bounds) seekToFrame(findFrameIndex(duration * (clientX - bounds.left) / bounds.width));
    if (target !== video) selectSubject(getTrackId(target));
  });

  section.addEventListener("keydown", (event) => {
    if (event.key === "Escape") selectSubject(null);
    if (event.target.role !== "slider" || event.altKey || event.metaKey) return;
    const current = frameTimes.findLastIndex((time) => time <= video.currentTime);
    const index = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: Infinity }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    seekToFrame(index);
    selectSubject(getTrackId(event.target));
  });

  video.addEventListener("play", updatePlayhead);
  video.addEventListener("seeked", updatePlayhead);
  new ResizeObserver(updateHighlight).observe(video);
}

document.querySelectorAll("section[data-seconds]").forEach(initializeSection);
