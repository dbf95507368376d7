// Fetches the charts' data when the log changes, and draws each chart when it becomes visible.
// The zoom range is stored in the page's `first` and `last` query parameters.

import { buildFigure } from "./figure.js";
import { createElement, fetchData, getElement } from "./live.js";

const ZOOM_PARAMETERS = ["first", "last"];
const plotsByTitle = new Map(), pendingFigures = new Map(), visiblePlots = new Set();
let requestedVersion = null, latestRequestId = 0, plotlyPromise = null;

function loadPlotly() {
  plotlyPromise ??= new Promise((resolve) => document.head.append(createElement("script", {
    src: "plotly/plotly.min.js",
    onload: () => resolve(true),
    onerror: () => {
      plotlyPromise = requestedVersion = null;
      resolve(false);
    },
  })));
  return plotlyPromise;
}

async function drawPlot(plot) {
  if (!visiblePlots.has(plot) || !(await loadPlotly()) || !pendingFigures.has(plot)) return;
  const isFirstDraw = !plot.data;
  Plotly.react(plot, pendingFigures.get(plot)());
  pendingFigures.delete(plot);
  if (isFirstDraw) {
    plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) setZoomRange([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
    });
  }
}

const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    visiblePlots[isIntersecting ? "add" : "delete"](target);
    drawPlot(target);
  }
}, { rootMargin: "200px" });

function getPlot({ group, title, note }) {
  if (!plotsByTitle.has(title)) {
    const plot = createElement("div", { className: "plot" });
    const caption = createElement("figcaption", {}, createElement("b", {}, title), " ", createElement("span", { className: "muted" }, note));
    document.querySelector(`.charts.${group}`).append(createElement("figure", { hidden: true }, caption, plot));
    plotsByTitle.set(title, plot);
    visibilityObserver.observe(plot);
  }
  return plotsByTitle.get(title);
}

function getZoomRange() {
  const query = new URLSearchParams(location.search);
  const [first, last] = ZOOM_PARAMETERS.map((name) => Number.parseFloat(query.get(name)));
  return Number.isFinite(last - first) && first < last ? [first, last] : null;
}

function setZoomRange(range) {
  const url = new URL(document.URL);
  ZOOM_PARAMETERS.forEach((name, index) => (range ? url.searchParams.set(name, Number(range[index].toFixed(2))) : url.searchParams.delete(name)));
  history.replaceState(null, "", url);
  loadCharts();
}

async function loadCharts() {
  const requestId = ++latestRequestId, zoomRange = getZoomRange();
  requestedVersion = getElement("log-version").textContent;
  const [first, last] = zoomRange ?? [-Infinity, Infinity];
  const data = await fetchData("data/charts", { first, last }).then((response) => response.json()).catch(() => null);
  if (requestId !== latestRequestId) return;
  if (!data) {
    requestedVersion = null; // the next refresh retries
    return;
  }
  for (const chart of data.charts) {
    const plot = getPlot(chart);
    plot.parentNode.hidden = !chart.has_data;
    pendingFigures.set(plot, () => buildFigure(chart, data, zoomRange));
    drawPlot(plot);
  }
  for (const section of document.querySelectorAll("[data-group]")) {
    section.hidden = !section.querySelector("figure:not([hidden])");
    section.querySelector(".reset-zoom").hidden = !zoomRange;
  }
}

for (const button of document.querySelectorAll(".reset-zoom")) button.onclick = () => setZoomRange(null);
document.addEventListener("refreshed", () => requestedVersion !== getElement("log-version").textContent && loadCharts());
matchMedia("(prefers-color-scheme: dark)").onchange = loadCharts;
await loadCharts();
