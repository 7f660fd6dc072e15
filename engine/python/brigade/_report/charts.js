// Turns a chart's spec into Plotly's traces and layout, for the steps and the runs in view.
// No text of the user's goes to Plotly, which would read it as markup.

const report = JSON.parse(document.getElementById("data").textContent);
const numbers = await unpack(document.getElementById("numbers").textContent);

/** Undoes `Pack.text` in arrays.py. */
async function unpack(text) {
  const characters = atob(text);
  const packed = new Uint8Array(characters.length).map((_, at) => characters.charCodeAt(at));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const bytes = new Uint8Array(planes.length);
  const count = planes.length / 8;
  for (let plane = 0; plane < 8; plane++)
    for (let at = 0; at < count; at++) bytes[at * 8 + plane] = planes[plane * count + at];
  return new Float64Array(bytes.buffer);
}

const valuesAt = (slice) => numbers.subarray(...slice);

function stepsAt(slice) {
  let step = 0;
  return valuesAt(slice).map((difference) => (step += difference));
}

const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

/** The points in view and one on either side. A pixel keeps its lowest and its highest. */
function thinned(steps, values, [first, last], pixels) {
  const from = Math.max(steps.findLastIndex((step) => step <= first), 0);
  const to = Math.min(steps.findLastIndex((step) => step < last) + 1, steps.length - 1);
  const pixelOf = (at) => Math.floor(((steps[at] - first) / (last - first + 1)) * pixels);
  const kept = [];
  for (let at = from; at <= to; ) {
    let [low, high] = [at, at];
    for (const pixel = pixelOf(at); at <= to && pixelOf(at) === pixel; at++) {
      if (values[at] < values[low]) low = at;
      if (values[at] > values[high]) high = at;
    }
    kept.push(...new Set([Math.min(low, high), Math.max(low, high)]));
  }
  return { x: kept.map((at) => steps[at]), y: kept.map((at) => values[at]) };
}

/** Symbols along a chart's top or bottom edge, one for each pixel that has any of the steps. */
function marks(steps, view, pixels, symbol, height, meta) {
  const inView = steps.filter((step) => step >= view.span[0] && step <= view.span[1]);
  const { x } = thinned(inView, inView.map(() => 0), view.span, pixels / 4);
  const marker = { symbol, size: 8, color: style("--red"), line: { width: 0 } };
  const y = x.map(() => height);
  return { x, y, yaxis: "y2", mode: "markers", marker, cliponaxis: false, meta };
}

/** Faint upright lines under the marks of alerts, unless they would hide the curves. */
function rules({ x }) {
  const steps = x.length > 30 ? [] : x;
  return {
    x: steps.flatMap((step) => [step, step, null]),
    y: steps.flatMap(() => [0, 1, null]),
    yaxis: "y2",
    mode: "lines",
    line: { color: style("--red"), width: 1, dash: "2px,3px" },
    opacity: 0.45,
    hoverinfo: "skip",
  };
}

/** Plotly would draw a constant 0.001 on a scale from -1 to 1. */
function linearAxis(levels) {
  const [low, high] = [Math.min(...levels), Math.max(...levels)];
  const range = low === high && low !== 0 ? [0, 2 * low].sort((a, b) => a - b) : undefined;
  return { type: "linear", range, autorange: !range, showticklabels: levels.length > 0 };
}

/** Plotly's own ticks on a log scale overlap in a low chart. */
function logAxis(levels, most) {
  const positive = levels.filter((level) => level > 0);
  const [low, high] = [Math.min(...positive), Math.max(...positive)];
  if (!(high > 3 * low)) return { type: "log", nticks: most, minorloglabels: "complete" };
  const [from, to] = [low, high].map((level) => Math.floor(Math.log10(level)));
  const powers = Array.from({ length: to - from + 1 }, (_, at) => from + at);
  const ticks = (digits) =>
    powers
      .flatMap((power) => digits.map((digit) => +`${digit}e${power}`))
      .filter((tick) => low <= tick && tick <= high);
  const found = [[1, 2, 5], [1, 3]].map(ticks).find((some) => some.length <= most) ?? ticks([1]);
  const tickvals = found.filter((_, at) => at % Math.ceil(found.length / most) === 0);
  const label = (tick) => (tick < 1e-3 || tick > 1e4 ? tick.toExponential() : `${tick}`);
  return { type: "log", tickvals, ticktext: tickvals.map(label) };
}

function lines(spec, view, pixels, height) {
  const shown = spec.curves.filter((curve) => !view.hidden.has(curve.run));
  const traces = shown.flatMap(({ run, steps, values, bad }) => {
    const { colour: color, dash } = report.runs[run];
    const points = thinned(stepsAt(steps), valuesAt(values), view.span, pixels);
    const curve = {
      ...points,
      mode: points.x.length < pixels / 10 ? "lines+markers" : "lines",
      line: { color, dash, width: 1.4 },
      marker: { size: 4 },
      opacity: shown.length > 1 ? 0.8 : 1,
      meta: { run, is: "curve" },
    };
    const alerts = stepsAt(report.runs[run].alerts);
    const top = marks(alerts, view, pixels, "triangle-down", 1, { run, is: "alert" });
    if (report.runs.length > 1) top.marker.color = color;
    return [curve, rules(top), top, marks(stepsAt(bad), view, pixels, "x", 0, { run, is: "bad" })];
  });
  const guides = Object.entries(spec.guides).map(([name, level]) => ({
    x: view.range,
    y: [level, level],
    text: ["", `${name}: ${level} `],
    textposition: "top left",
    mode: "lines+text",
    cliponaxis: false,
    line: { color: style("--faint"), width: 1, dash: "dash" },
    hoverinfo: "skip",
  }));
  const drawn = [...guides, ...traces].filter((trace) => trace.x.length > 0);
  const yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  const levels = drawn.flatMap((trace) => (trace.yaxis ? [] : trace.y));
  const yaxis = spec.log ? logAxis(levels, Math.floor(height / 24)) : linearAxis(levels);
  // With no trace of its own, the y axis would be dropped, and the marks' axis with it.
  return { traces: [...drawn, { x: [], y: [] }], layout: { hovermode: "x", yaxis, yaxis2 } };
}

function heatMap(spec, [zmin, zmax], y, yaxis) {
  const x = Array.from(stepsAt(spec.edges), (edge) => edge + 0.5);
  const [cells, width] = [valuesAt(spec.cells), x.length - 1];
  const z = spec.rows.map((_, row) => Array.from(cells.subarray(row * width, (row + 1) * width)));
  const colours = style(`--${spec.type}`).split(",");
  const colorscale = colours.map((colour, at) => [at / (colours.length - 1), colour.trim()]);
  const meta = { is: spec.type };
  return {
    traces: [{ type: "heatmap", x, y, z, zmin, zmax, colorscale, showscale: false, meta }],
    layout: { hovermode: "closest", yaxis },
  };
}

const TYPES = {
  lines,
  shares: (spec) => heatMap(spec, [-4, 0], spec.rows, { dtick: 1 }),
  late: (spec) => {
    const names = spec.rows.map((rank) => `rank ${rank}`);
    return heatMap(spec, [0, 50], names, { type: "category", autorange: "reversed", dtick: 1 });
  },
};

function figureOf(spec, view, width, height) {
  const { traces, layout } = TYPES[spec.type](spec, view, width, height);
  const showgrid = spec.type === "lines";
  const axis = { showgrid, gridcolor: style("--grid"), zeroline: false, ticks: "" };
  const wholeSteps = view.span[1] - view.span[0] < 8 ? { dtick: 1 } : {};
  return {
    data: traces.map((trace) => ({ hoverinfo: "none", ...trace })),
    layout: {
      ...layout,
      width,
      height,
      margin: { l: { lines: 54, shares: 24, late: 62 }[spec.type], r: 22, t: 8, b: 20 },
      font: { family: "system-ui, sans-serif", size: 11, color: style("--faint") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      xaxis: {
        ...axis,
        type: "linear",
        range: [...view.range],
        tickformat: ",d",
        tickangle: 0,
        ...wholeSteps,
      },
      yaxis: { ...axis, fixedrange: true, exponentformat: "e", ...layout.yaxis },
    },
    config: {
      displayModeBar: false,
      doubleClick: false,
      showTips: false,
      showAxisDragHandles: false,
    },
  };
}
