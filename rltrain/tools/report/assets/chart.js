// One metric's chart, with the runs overlaid.

const AXES = {
  step: { name: "steps", title: "training steps", at: (run, step) => step },
  env: { name: "environment steps", title: "environment steps", at: (run, step) => run.clock[step][1] },
  time: { name: "time", title: "time in steps and evaluations", at: (run, step) => run.clock[step][0] },
};
const MARGIN = { right: 20, top: 8, bottom: 40 };
const TITLE_WIDTH = 28, DIGIT_WIDTH = 7.5;

function ticks(low, high, count, finest = 0) {
  const rough = Math.max((high - low) / count, finest), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, place) => (first + place) * gap);
}

/** With as many digits as tell the ticks apart. */
function labels(values) {
  const digits = [4, 6, 9].find((count) => unique(values.map((value) => number(value, count))).length === values.length);
  return values.map((value) => number(value, digits));
}

/** The mean of the points within `reach` on either side, which does not lag. */
function smoothed(points, reach) {
  return points.map((point, place) => {
    const near = points.slice(Math.max(0, place - reach), place + reach + 1);
    return { ...point, y: sum(near.map(({ y }) => y)) / near.length };
  });
}

function quantity(metric) {
  if (metric.startsWith("time/")) return "seconds";
  const name = metric.replace(/^eval\/.*\/|^(eval|episode)\//, "").replace(/^(\w+)\/(mean|max)$/, "$2 $1");
  return name.length > 22 ? name.split("/").at(-1).slice(0, 22) : name;
}

/** Where a point is, as its kind of run counts time. */
function moment(run, step, axis) {
  const passed = run.clock[step][1];
  if (passed === null) return `step ${whole(step)}`;
  return `${counted(passed, "environment step")}${axis === "step" ? ` (step ${whole(step)})` : ""}`;
}

/** The marks of a chart of that size, and where on it a value of the horizontal axis is. */
function plot(metric, lines, view, width, height) {
  const all = lines.flatMap((line) => line.points);
  const extreme = (pick, key) => all.reduce((most, point) => pick(most, point[key]), all[0][key]);
  const [left, right] = [extreme(Math.min, "x"), extreme(Math.max, "x")];
  let [bottom, top] = [extreme(Math.min, "low"), extreme(Math.max, "high")];
  const pad = (top - bottom) * 0.06 || Math.abs(top) * 0.1 || 1;
  [bottom, top] = [bottom - pad, top + pad];
  const down = height - MARGIN.top - MARGIN.bottom, yTicks = ticks(bottom, top, down / 32), yLabels = labels(yTicks);
  const indent = TITLE_WIDTH + DIGIT_WIDTH * Math.max(4, ...yLabels.map(({ length }) => length));
  const across = width - indent - MARGIN.right;
  const x = (value) => indent + across * (right > left ? (value - left) / (right - left) : 0.5);
  const y = (value) => MARGIN.top + (down * (top - value)) / (top - bottom);
  const trace = (points, key) => points.map((point) => `${x(point.x).toFixed(1)},${y(point[key]).toFixed(1)}`).join(" ");

  const unit = view.axis !== "time" || right < 120 ? 1 : right < 7200 ? 60 : 3600;
  const suffix = view.axis === "time" ? { 1: " s", 60: " min", 3600: " h" }[unit] : "";
  const xTicks = right > left ? ticks(left / unit, right / unit, across / 60, suffix ? 0 : 1) : [left / unit];
  const grid = [
    yTicks.map((tick, place) => [
      shape("line", { class: "grid", x1: indent, x2: width - MARGIN.right, y1: y(tick), y2: y(tick) }),
      shape("text", { x: indent - 7, y: y(tick) + 4, "text-anchor": "end" }, yLabels[place]),
    ]),
    labels(xTicks).map((text, place) => shape("text", { x: x(xTicks[place] * unit), y: height - 23, "text-anchor": "middle" }, text + suffix)),
    shape("text", { class: "title", x: indent + across / 2, y: height - 5 }, AXES[view.axis].title),
    shape("text", { class: "title", transform: `translate(13 ${MARGIN.top + down / 2}) rotate(-90)` }, quantity(metric)),
  ];
  const drawn = lines.map(({ run, points, band, merged }) => {
    const reach = band ? 0 : Math.round((view.smoothing * points.length) / 1000);
    const outline = `${trace(points, "high")} ${trace([...points].reverse(), "low")}`;
    const marks = points.length > (band ? 50 : 12) ? [] : points.map((point) => [
      band && shape("line", { class: "whisker", x1: x(point.x), x2: x(point.x), y1: y(point.low), y2: y(point.high) }),
      shape("circle", { cx: x(point.x), cy: y(point.y), r: 2.5 }),
    ]);
    return painted(shape("g", {},
      (band || merged > 1) && shape("polygon", { points: outline }),
      reach > 0 && shape("polyline", { class: "raw", points: trace(points, "y") }),
      shape("polyline", { class: "line", points: trace(smoothed(points, reach), "y") }),
      marks,
    ), run.colour);
  });
  return { marks: [grid, drawn], x };
}

/** A figure that is empty until its `drawAt` gets a width. */
function chart(metric, runs, view, height) {
  const lines = runs.filter((run) => run.series[metric]).map((run) => {
    const series = run.series[metric], at = AXES[view.axis].at;
    const points = series.points.map(([step, y, low = y, high = y]) => ({ step, x: at(run, step), y, low, high }));
    return { run, ...series, points };
  });
  const stops = unique(lines.flatMap(({ points }) => points.map((point) => point.x))).sort((a, b) => a - b);
  const svg = shape("svg", { height, tabindex: 0, role: "application", "aria-label": `${metric}. The arrow keys read its values.` });
  const cursor = shape("line", { class: "cursor", y1: MARGIN.top, y2: height - MARGIN.bottom });
  const tip = Object.assign(el("div.tip"), { ariaLive: "polite" });
  let x, width, place = stops.length - 1;

  function read(wanted) {
    place = Math.min(Math.max(wanted, 0), stops.length - 1);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(stops[place]));
    tip.classList.toggle("left", x(stops[place]) > width / 2);
    fill(tip, lines.map(({ run, points, merged }) => {
      const { step, y, low, high } = least(points, (point) => Math.abs(point.x - stops[place]));
      const range = low < high ? `${number(low)} to ${number(high)}, ` : "";
      const when = `${merged > 1 ? "mean up to" : "at"} ${moment(run, step, view.axis)}`;
      return el("div", named(run), " ", el("b", number(y)), el("span.dim", ` ${range}${when}`));
    }));
  }

  const hide = () => fill(tip, []);
  svg.onpointermove = svg.onpointerdown = (event) => {
    const box = svg.getBoundingClientRect(), at = ((event.clientX - box.left) * width) / box.width;
    read(stops.indexOf(least(stops, (stop) => Math.abs(x(stop) - at))));
  };
  // A finger leaves as it is lifted, which is when its value is read.
  svg.onpointerleave = (event) => {
    if (event.pointerType === "mouse") hide();
  };
  svg.addEventListener("focus", () => read(place));
  svg.addEventListener("blur", hide);
  svg.addEventListener("keydown", (event) => {
    const leap = Math.ceil(stops.length / 10);
    const move = { ArrowLeft: -1, ArrowRight: 1, PageUp: -leap, PageDown: leap, Home: -Infinity, End: Infinity }[event.key];
    if (event.key === "Escape") hide();
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    read(place + move);
  });

  const nulls = sum(lines.map((line) => line.nulls));
  const remarks = [lines.find((line) => line.band)?.band, nulls > 0 && `no value at ${counted(nulls, "step")}`].filter(Boolean);
  const figure = el("figure.card", el("figcaption", el("b", metric), el("span.dim", remarks.join(", "))), svg, tip);
  figure.dataset.metric = metric;
  figure.drawAt = (shownAt) => {
    if (shownAt === width) return;
    const drawing = plot(metric, lines, view, (width = shownAt), height);
    x = drawing.x;
    svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    fill(svg, [drawing.marks, cursor]);
    if (tip.firstChild) read(place);
  };
  return figure;
}
