// Converts one chart's data to a Plotly figure.

const getCssColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
// Plotly interprets HTML tags and % in labels.
const escapeLabel = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

function buildLineTraces({ x, y, raw, low, high }, color, formatHover, isFaint) {
  const background = { x, mode: "lines", hoverinfo: "skip" };
  const traces = raw ? [{ ...background, y: raw, line: { color: `${color}55`, width: 1 } }] : [];
  if (low) {
    const edge = { ...background, line: { width: 0 } };
    traces.push({ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: `${color}2a` });
  }
  const line = { color: isFaint ? `${color}99` : color, width: isFaint ? 1.2 : 2 };
  const mode = x.length < 12 && !isFaint ? "lines+markers" : "lines";
  return [...traces, { x, customdata: x, y, mode, line, hovertemplate: formatHover(raw ? "trend" : low ? "mean" : "") }];
}

function buildMarkerTraces(series, color, formatHover, isSingleRun, xOffset) {
  const isReport = series.kind === "report";
  return [true, false].map((valid) => {
    const selectValues = (values) => values.filter((_, index) => series.valid[index] === valid);
    const y = selectValues(series.y), markerColor = valid || !isSingleRun ? color : getCssColor("danger");
    const getErrorLengths = (bounds) => selectValues(bounds).map((bound, index) => (bound === null ? 0 : Math.abs(bound - y[index])));
    const errorBars = series.low && { array: getErrorLengths(series.high), arrayminus: getErrorLengths(series.low), symmetric: false };
    return {
      x: selectValues(series.x).map((update) => update + xOffset), customdata: selectValues(series.x), y, mode: "markers", cliponaxis: false,
      marker: {
        color: valid && isReport && isSingleRun ? getCssColor("text") : markerColor, size: isReport ? 11 : 8,
        symbol: valid ? (isReport ? "diamond" : "circle") : "x",
      },
      error_y: errorBars ? { ...errorBars, color: `${markerColor}99`, thickness: 1.2, width: 3 } : { visible: false },
      hovertemplate: formatHover(`${isReport ? "in the final report" : "on the selection prompts"}${valid ? "" : ", not valid"}`),
    };
  });
}

// The range includes 0 and the band's limits. Interval bounds are clamped to ±100%.
function getPercentRange({ series, band }) {
  const bounds = series.flatMap((trace) => [...(trace.low ?? []), ...(trace.high ?? [])]);
  const values = [...series.flatMap((trace) => trace.y), ...bounds.map((bound) => Math.max(-1, Math.min(bound, 1)))];
  values.push(0, ...(band ?? []).filter((edge) => edge > -1));
  const [low, high] = [Math.min(...values), Math.max(...values)], margin = 0.1 * (high - low) || 0.01;
  return [low - margin, high + margin];
}

export function buildFigure(chart, { runs, stages, updates }, zoomRange) {
  const isSingleRun = runs.length === 1, format = chart.evaluation_column ? "+.1%" : ".4~g";
  const range = zoomRange ?? [0, updates * (1.02 + 0.01 * runs.length) + 0.2];
  const data = chart.series.flatMap((series) => {
    const color = getCssColor(`series-${series.run}`), name = isSingleRun ? "" : `${escapeLabel(runs[series.run])}<br>`;
    const formatHover = (suffix) => `${name}update %{customdata:,d}: %{y:${format}} ${suffix}<extra></extra>`;
    if (series.kind === "line") return buildLineTraces(series, color, formatHover, chart.evaluation_column);
    // Runs are evaluated at the same updates, so their markers are offset to avoid overlap.
    return buildMarkerTraces(series, color, formatHover, isSingleRun, (series.run - (runs.length - 1) / 2) * 0.018 * (range[1] - range[0]));
  });
  const visibleStages = stages.filter(({ offset }) => offset >= range[0] && offset < range[1]);
  const shapes = visibleStages.slice(zoomRange ? 0 : 1).map(({ offset }) => ({
    type: "line", x0: offset + 0.5, x1: offset + 0.5, yref: "paper", y0: 0, y1: 1, line: { color: getCssColor("muted"), width: 1, dash: "dot" },
  }));
  if (chart.band) {
    const [y0, y1] = chart.band;
    shapes.push({ type: "rect", xref: "paper", x0: 0, x1: 1, y0, y1, fillcolor: `${getCssColor("good")}1f`, line: { width: 0 }, layer: "below" });
  }
  const labeledStages = chart.group === "progress" ? visibleStages : [];
  const axis = { gridcolor: `${getCssColor("border")}88`, zerolinecolor: getCssColor("muted"), automargin: true, ticklabelstandoff: 4 };
  const layout = {
    height: chart.group === "progress" ? 250 : 180, margin: { l: 46, r: 10, t: labeledStages.length ? 20 : 8, b: 24 },
    paper_bgcolor: "#0000", plot_bgcolor: "#0000", font: { color: getCssColor("muted"), family: "system-ui, sans-serif", size: 11 },
    showlegend: false, hovermode: "closest", shapes,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    annotations: labeledStages.map(({ name, offset }) => ({
      text: name, x: offset + 0.5, xanchor: "left", yref: "paper", y: 1, yanchor: "bottom", showarrow: false,
    })),
    xaxis: { ...axis, range, zeroline: false, dtick: range[1] - range[0] < 8 ? 1 : undefined },
    yaxis: {
      ...axis, fixedrange: true, zeroline: Boolean(chart.evaluation_column), nticks: 6,
      ...(chart.evaluation_column && { tickformat: "+.1~%", range: getPercentRange(chart) }),
    },
  };
  return { data, layout, config: { displayModeBar: false, responsive: true, doubleClick: false, showTips: false } };
}
