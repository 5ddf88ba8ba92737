// Line charts. A point is [x, y], or [x, y, low, high] where it has a band.

const MARGIN = { top: 8, right: 20, bottom: 34 };
const AXIS_FONT = "11px system-ui, sans-serif";
const MOST_DOTS = 40;
const FIRST_METRICS = [
  "success",
  "held-out success",
  "reward",
  "warm-up loss",
  "entropy",
  "loss",
  "warm-up grad_norm",
];
const CHART_COUNT = 4;

const isRate = (name) => /(success|tool[_ ]use|_rate)( so far)?$/.test(name)
  && !name.endsWith("learning_rate");
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: AXIS_FONT });

// Round values that enclose the range, about `count` steps apart.
function ticksFor(low, high, count, smallestStep = 0) {
  if (high - low <= 1e-9 * Math.abs(high)) {
    const margin = Math.abs(high) / 2;
    [low, high] = margin ? [low - margin, high + margin] : [0, 1];
  }
  const rough = Math.max((high - low) / count, smallestStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / step + 1e-9);
  const length = Math.ceil(high / step - 1e-9) - first + 1;
  return Array.from({ length }, (_, n) => Number(((first + n) * step).toPrecision(12)));
}

function plainNumber(value, digits = 12) {
  const rounded = Number(value.toPrecision(digits)) || 0;
  const size = Math.abs(rounded);
  if (size && (size < 1e-4 || size >= 1e9)) return withMinus(rounded.toExponential());
  return withMinus(rounded.toLocaleString("en", { maximumSignificantDigits: digits }));
}

const percent = (value, digits) => `${plainNumber(100 * value, digits)}%`;
const compact = (value) =>
  value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 });

// The left margin follows the widest label, so that none is clipped.
function axesOf(chart, width, height) {
  const points = chart.lines.flatMap((line) => line.points);
  const values = points.flatMap((point) => point.slice(1)).filter((value) => value !== null);
  const [low, high] = [least(values), most(values)];
  const isShare = isRate(chart.title) && low >= 0 && high <= 1;
  const yTicks = isShare ? [0, 0.5, 1] : ticksFor(low, high, 3);
  const format = isShare ? percent : plainNumber;
  const left = 10 + Math.ceil(most(yTicks.map((tick) => ruler.measureText(format(tick)).width)));
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const end = most([1, chart.end ?? 0, ...points.map(([x]) => x)]);
  const xTicks = ticksFor(0, end, Math.max(2, (right - left) / 60), 1).filter((x) => x <= end);
  const [floor, ceiling] = [yTicks[0], yTicks.at(-1)];
  const x = (value) => left + (value / end) * (right - left);
  const y = (value) => bottom - ((value - floor) / (ceiling - floor)) * (bottom - MARGIN.top);
  return { left, right, bottom, xTicks, yTicks, format, x, y };
}

function drawAxes(chart, { left, right, bottom, xTicks, yTicks, format, x, y }) {
  const rule = (className, value) =>
    svgElement("line", { class: className, x1: left, x2: right, y1: y(value), y2: y(value) });
  const label = (className, x, y, text) => svgElement("text", { class: className, x, y }, text);
  return [
    yTicks.map((tick) => [rule("rule", tick), label("y", left - 6, y(tick) + 4, format(tick))]),
    xTicks.map((tick) => label("x", x(tick), bottom + 15, compact(tick))),
    label("unit", (left + right) / 2, bottom + 29, chart.x),
    chart.threshold ? rule("threshold", chart.threshold) : null,
  ];
}

function drawLine({ name, colour, points }, { x, y }) {
  const path = (series, column) => series.map((point) => `${x(point[0])},${y(point[column])}`);
  const banded = points.filter((point) => point.length > 2);
  const outline = [...path(banded, 2), ...path(banded, 3).reverse()].join(" ");
  const dot = (point) => svgElement("circle", { cx: x(point[0]), cy: y(point[1]), r: 2.5 });
  return svgElement(
    "g",
    { class: "line", color: colour, "data-name": name },
    banded.length ? svgElement("polygon", { points: outline }) : null,
    svgElement("polyline", { points: path(points, 1).join(" ") }),
    points.length <= MOST_DOTS ? points.map(dot) : null,
  );
}

// The legend is also the read-out: each line's value at the cursor, or else its last.
function legendOf(chart, axes, at) {
  const nearest = (points) =>
    points.reduce((a, b) => (Math.abs(b[0] - at) < Math.abs(a[0] - at) ? b : a));
  const entries = chart.lines.map(({ name, colour, points }) => {
    if (!points.length) return null;
    const [x, value, low, high] = at === null ? points.at(-1) : nearest(points);
    // A step that a run never took has no value. Counts of tokens never agree exactly.
    if (at !== null && (chart.x.endsWith("step") ? x !== at : at > points.at(-1)[0])) return null;
    const band = low < high ? ` [${axes.format(low, 3)}, ${axes.format(high, 3)}]` : "";
    const key = element("i", { className: "swatch", style: `background: ${colour}` });
    const label = chart.lines.length > 1 ? [key, `${name} `] : null;
    return span("entry", label, element("b", {}, axes.format(value, 3)), band);
  });
  const count = whole(Math.round(at));
  const place = chart.x.endsWith("step") ? `${chart.x} ${count}` : `${count} ${chart.x}`;
  const threshold = chart.threshold && `threshold ${percent(chart.threshold, 3)} dotted`;
  const where = at === null ? "latest" : `at ${place}`;
  return [entries, span("faint", joined(where, chart.band, threshold))];
}

// The pointer and the arrow keys move a cursor along the points.
function addCursor(plot, svg, legend, chart, axes) {
  const places = distinct(chart.lines.flatMap((line) => line.points.map(([x]) => x)));
  places.sort((a, b) => a - b);
  const cursor = svgElement("line", { class: "cursor", y1: MARGIN.top, y2: axes.bottom });
  let index = null;
  const moveTo = (wanted) => {
    index = wanted;
    fill(legend, legendOf(chart, axes, index === null ? null : places[index]));
    if (index === null) return cursor.remove();
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, axes.x(places[index]));
    svg.append(cursor);
  };
  plot.onpointermove = (event) => {
    const pointer = event.clientX - svg.getBoundingClientRect().left;
    const distances = places.map((place) => Math.abs(axes.x(place) - pointer));
    moveTo(distances.indexOf(least(distances)));
  };
  plot.onpointerleave = plot.onblur = () => moveTo(null);
  plot.onkeydown = (event) => {
    const shift = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const last = places.length - 1;
    if (shift) moveTo(Math.max(0, Math.min(last, (index ?? last) + shift)));
  };
  moveTo(null);
}

// It is drawn in real pixels, and so again whenever its width changes.
function chartFrame(heading, height) {
  const plot = element("div", { className: "plot", tabIndex: 0, role: "img" });
  const legend = box("legend");
  const frame = box("chart", heading, plot, legend);
  let chart = null;
  const draw = () => {
    const width = plot.clientWidth;
    if (!chart || !width) return;
    if (!chart.lines.some((line) => line.points.length)) {
      plot.onpointermove = plot.onpointerleave = plot.onblur = plot.onkeydown = null;
      fill(legend);
      return fill(plot, span("faint", "There are no values to draw."));
    }
    const axes = axesOf(chart, width, height);
    const lines = chart.lines.map((line) => drawLine(line, axes));
    const svg = svgElement("svg", { width, height }, drawAxes(chart, axes), lines);
    fill(plot, svg);
    addCursor(plot, svg, legend, chart, axes);
  };
  plot.style.height = `${height}px`;
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(plot);
  frame.show = (data) => {
    chart = data;
    plot.ariaLabel = `${chart.title} by ${chart.x}. The arrow keys read out its values.`;
    draw();
  };
  return frame;
}

function metricFrame(key) {
  const select = element("select", { id: key, ariaLabel: "Metric" });
  select.onchange = () => address.replace({ [key]: select.value });
  const frame = chartFrame(select, 130);
  frame.classList.add("card");
  return frame;
}

async function showCharts({ metrics, charts, revision }, isComparing) {
  // A comparison has its held-out curve above, and a warm-up alone has little but its loss.
  const usual = FIRST_METRICS.filter((name) => !(isComparing && name === "held-out success"));
  const first = distinct([...usual, ...metrics]).filter((name) => metrics.includes(name));
  const hasSteps = metrics.some((name) => !name.includes("held-out "));
  const choices = metrics.toSorted().map((name) => [name, name.replaceAll("_", " ")]);
  const section = byId("charts");
  section.hidden = !hasSteps;
  const shown = (hasSteps ? first.slice(0, CHART_COUNT) : []).map(async (usualMetric, place) => {
    const key = `chart${place + 1}`;
    const frame = section.children[place] ?? section.appendChild(metricFrame(key));
    const metric = metrics.includes(address.get(key)) ? address.get(key) : usualMetric;
    offer(byId(key), choices, metric);
    const version = JSON.stringify([charts, metric, revision]);
    if (frame.version === version) return;
    frame.show({ ...(await source.chart(charts, metric)), title: metric });
    frame.version = version;
  });
  while (section.children.length > shown.length) section.lastChild.remove();
  await Promise.all(shown);
}
