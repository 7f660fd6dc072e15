// The page's controls. A chart is drawn only while it is on the screen, so thousands cost nothing.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);

const view = { span: report.span, range: [], hidden: new Set() };
const onScreen = new Set();
const current = new Set(); // the charts that show the view as it is
let drawing = false;

async function drawAll() {
  if (drawing) return;
  drawing = true;
  document.body.ariaBusy = "true";
  try {
    for (let chart; (chart = [...onScreen].find((chart) => !current.has(chart))); ) {
      current.add(chart);
      if (chart.clientWidth > 0) await draw(chart);
      await new Promise((resume) => setTimeout(resume)); // lets the reader scroll and type
    }
  } finally {
    drawing = false;
    document.body.ariaBusy = "false";
  }
}

async function draw(chart) {
  const fresh = !chart.data;
  const spec = report.charts[chart.dataset.chart];
  await Plotly.react(chart, figureOf(spec, view, chart.clientWidth, chart.clientHeight));
  if (!fresh) return;
  chart.on("plotly_relayout", ({ "xaxis.range[0]": first, "xaxis.range[1]": last }) => {
    if (first !== undefined) zoom(first, last);
  });
  chart.on("plotly_doubleclick", () => zoom(...report.span));
  chart.on("plotly_hover", showTip);
  chart.on("plotly_unhover", () => (one("#tip").hidden = true));
}

function redraw() {
  one("#tip").hidden = true;
  current.clear();
  drawAll();
}

function zoom(...ends) {
  const within = (step) => Math.min(Math.max(Math.round(step), report.span[0]), report.span[1]);
  const [first, last] = (view.span = ends.map(within).sort((a, b) => a - b));
  const margin = Math.max((last - first) / 100, 0.5);
  view.range = [first - margin, last + margin];
  [one("#first").value, one("#last").value] = view.span;
  one("#all").disabled = first === report.span[0] && last === report.span[1];
  redraw();
}

/** Hides the runs that are unticked, and the layers that the filter does not match. */
function filter() {
  const literal = (text) => text.replace(/[^\w\s]/g, "\\$&");
  const words = one("#filter").value.trim().split(/\s+/);
  const patterns = words.map((word) => word.split("*").map(literal).join(".*"));
  const wanted = new RegExp(patterns.join("|"), "i");
  for (const element of all("[data-run], .layer")) {
    const name = element.matches(".layer") ? element.querySelector(".name").textContent : null;
    element.hidden = view.hidden.has(+element.dataset.run) || (name !== null && !wanted.test(name));
  }
  for (const kind of all("details")) {
    const [layers, shown] = [all(".layer", kind).length, all(".layer:not([hidden])", kind).length];
    kind.querySelector("output").value = shown < layers ? `${shown} of ${layers}` : "";
  }
}

function sortLayers(oddestFirst) {
  const key = ({ dataset }) => (oddestFirst ? -dataset.oddness : +dataset.order);
  for (const body of all(".layers tbody"))
    body.append(...[...body.rows].sort((a, b) => key(a) - key(b)));
}

function messagesAt(run, step) {
  const rows = all(`#alerts [data-run="${run}"]:has(.step[value="${step}"])`);
  return rows.map((row) => row.querySelector(".message").textContent.trim()).join("\n");
}

function describe({ x, y, z, data: { meta } }) {
  const step = `step ${Math.round(x).toLocaleString("en")}`;
  const run = report.runs.length > 1 && "run" in meta ? `${report.runs[meta.run].label}, ` : "";
  const words = {
    curve: () => +y.toPrecision(4),
    alert: () => messagesAt(meta.run, x) || "an alert",
    bad: () => "a NaN or an infinity",
    late: () => (z == null ? `${y} has no times` : `${y} is late by ${z}% of the step`),
    shares: () => `${z > -4 ? +(100 * 10 ** z).toPrecision(2) : "under 0.01"}% are near ${y}`,
  };
  return `${run}${step}: ${words[meta.is]()}`;
}

function showTip({ points, event }) {
  const tip = one("#tip");
  tip.textContent = points.map(describe).join("\n");
  tip.hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  tip.style.left = `${Math.min(event.clientX + 14, clientWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, clientHeight - tip.offsetHeight - 8)}px`;
}

function on(type, selector, handle) {
  document.addEventListener(type, ({ target }) => target.matches(selector) && handle(target));
}

on("input", "#filter", () => {
  filter();
  const layers = one("details");
  if (layers?.getBoundingClientRect().top > innerHeight - 200) layers.scrollIntoView();
});
on("change", "#oddest", (box) => sortLayers(box.checked));
on("click", "#all", () => zoom(...report.span));
on("change", "#first, #last", () => zoom(one("#first").value || 0, one("#last").value || Infinity));
on("click", ".step", ({ value }) => {
  const reach = Math.max((report.span[1] - report.span[0]) / 200, 20);
  zoom(+value - reach, +value + reach);
});
on("change", ".log", (box) => {
  report.charts[box.closest("figure").querySelector(".chart").dataset.chart].log = box.checked;
  redraw();
});
on("change", ".run", (box) => {
  view.hidden[box.checked ? "delete" : "add"](+box.value);
  filter();
  redraw();
});
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);

const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      onScreen[isIntersecting ? "add" : "delete"](target);
      if (!isIntersecting) current.delete(target);
    }
    drawAll();
  },
  { rootMargin: "200px" },
);
zoom(...report.span);
for (const chart of all(".chart")) watcher.observe(chart);
