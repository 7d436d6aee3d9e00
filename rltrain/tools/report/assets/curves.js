// The section of charts, by topic, with its controls.

const TOPICS = [
  ["Evaluation", /^eval\//],
  ["Rewards", /^(reward|filter)\//],
  ["Episodes", /^(episode|tokens|tools|cut_off)\/|^samples$/],
  ["Sampler check", /_gap$|^staleness\//],
  ["Seconds and speed", /^time\/|_per_s$/],
  ["Learning", /./],
];

function showCurves(section, everyRun) {
  const inEnvSteps = everyRun.every((run) => Object.values(run.clock).every(([, steps]) => steps !== null));
  const axes = Object.keys(AXES).filter((axis) => axis !== "env" || inEnvSteps);
  const view = { axis: inEnvSteps ? "env" : "step", smoothing: 0, filter: "", hidden: new Set(), open: new Set(["Learning"]) };
  const body = el("div"), scores = everyRun.flatMap((run) => run.scores.map(({ name }) => name));

  /** A chart is drawn at the size that it is shown at, so that its text keeps its own. */
  function fit() {
    const widths = [...body.querySelectorAll("figure")].map((figure) => [figure, figure.querySelector("svg").clientWidth]);
    for (const [figure, width] of widths) if (width) figure.drawAt(width);
  }

  function topic(title, metrics, runs) {
    const grid = el("div.charts"), details = el("details", el("summary", `${title} `, el("span.dim", metrics.length)), grid);
    const build = () => details.open && !grid.firstChild && fill(grid, metrics.map((name) => chart(name, runs, view, 200)));
    details.open = Boolean(view.filter) || view.open.has(title);
    details.ontoggle = () => {
      if (!view.filter) view.open[details.open ? "add" : "delete"](title);
      build();
      fit();
    };
    build();
    return details;
  }

  function draw() {
    const runs = everyRun.filter((run) => !view.hidden.has(run));
    const seriesOf = (metric) => runs.map((run) => run.series[metric]).filter(Boolean);
    const metrics = unique(runs.flatMap((run) => Object.keys(run.series))).filter((name) => name.includes(view.filter)).sort();
    const [headline, others] = [true, false].map((wanted) => metrics.filter((name) => scores.includes(name) === wanted));
    headline.sort((a, b) => a.startsWith("eval/") - b.startsWith("eval/"));
    const value = (metric) => seriesOf(metric)[0].last[1];
    const isFlat = (series, name) => series.constant && series.points.length > 1 && !series.nulls && series.last[1] === value(name);
    const flat = others.filter((name) => seriesOf(name).every((series) => isFlat(series, name)));
    const titleOf = (metric) => TOPICS.find(([, pattern]) => pattern.test(metric))[0];
    const titles = unique(["Learning", ...TOPICS.map(([title]) => title)]);
    const topics = titles.map((title) => [title, others.filter((name) => !flat.includes(name) && titleOf(name) === title)]);
    const merged = runs.map((run) => [run, Math.max(0, ...Object.values(run.series).map((series) => series.merged))]);
    fill(body, [
      !metrics.length && el("p.note", view.filter ? "No metric has that in its name." : "There is no step to show."),
      metrics.length > 0 && el("p.note", "For a chart's values, point at it, tap it, or tab to it and use the arrow keys."),
      el("div.charts.wide", headline.map((name) => chart(name, runs, view, 260))),
      merged.filter(([, size]) => size > 1).map(([run, size]) => el("p.note", named(run),
        `: a point is the mean of up to ${whole(size)} values, and its band runs from the lowest of them to the highest. `,
        "metrics.jsonl has every step.")),
      topics.filter(([, own]) => own.length).map(([title, own]) => topic(title, own, runs)),
      flat.length > 0 && Object.assign(el("details", el("summary", "Never changed ", el("span.dim", flat.length)),
        el("p.note", flat.map((name) => [el("code", `${name} = ${number(value(name))}`), " "]))), { open: Boolean(view.filter) }),
    ]);
    fit();
  }

  const change = (values) => draw(Object.assign(view, values));
  const switches = everyRun.length > 1 && everyRun.map((run) => {
    const box = Object.assign(el("input"), { type: "checkbox", checked: true });
    box.onchange = () => draw(view.hidden[box.checked ? "delete" : "add"](run));
    return el("label", box, named(run));
  });
  section.append(el("div.controls.sticks",
    menu("Against", axes.map((axis) => [axis, AXES[axis].name]), view.axis, (axis) => change({ axis })),
    input("Smoothing", { type: "range", min: 0, max: 60, value: 0 }, (smoothing) => change({ smoothing })),
    input("Metric", { type: "search", placeholder: "part of a name" }, (text) => change({ filter: text.trim() })),
    switches,
  ), body);
  addEventListener("resize", fit);
  draw();
}
