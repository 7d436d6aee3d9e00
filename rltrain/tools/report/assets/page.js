// The sections that are only read, and the page's start.

const COLOURS = ["#3478e5", "#e8710a", "#1a9e6c", "#c850c0", "#d9434e", "#0aa5c2", "#a8900d", "#8a6fe8"];
const PHASE_COLOURS = {
  "Sampling and scoring": "#2b8a9c", Environment: "#2b8a9c", Training: "#6659c9", "Acting and learning": "#6659c9",
  "Syncing weights": "#bd5a8f", Evaluation: "#b07a1c", Other: "#7c8696",
};

function score({ name, about, values }) {
  const figures = values.map(({ value, when, interval, faults }) => el("div",
    el("div.figure", value === null ? "none" : number(value, 3)),
    el("div.dim", when),
    interval.length > 0 && el("div.dim", `95%: ${interval.map((bound) => number(bound, 3)).join(" to ")}`),
    faults.map((fault) => el("div.fault", fault))));
  return el("div", el("b", name), about && el("div.dim", about),
    el("div.values", figures.map((figure, place) => [place > 0 && el("div.figure.dim", "→"), figure])));
}

function runCard(run) {
  const { settings, state } = run;
  const about = settings.kind === "control"
    ? [settings["algorithm.name"], settings["env.id"]]
    : [settings["model.path"], settings["env.id"], settings.kind === "language" ? settings["algorithm.advantage"] : settings.kind];
  return painted(el("div.card.summary",
    el("h1", run.name, " ", el(`span.badge.${state.word}`, state.word)),
    el("div.dim", about.filter((text) => text && text !== "null").join(" · ")),
    el("p.state", state.text),
    state.next && el("p", state.next, " ", el("code.command", state.command)),
    run.verdict && el("p.verdict", state.word !== "finished" && "So far: ", run.verdict),
    run.changes.length > 0 && Object.assign(el("details",
      el("summary", `${counted(run.changes.length, "change")} on resuming`), run.changes.map((text) => el("div", text)),
    ), { open: run.changes.length <= 5 }),
    el("div.scores", run.scores.map(score)),
  ), run.colour);
}

function showWarnings(section, runs, openRollouts) {
  const hasRollouts = (run, step) => run.samples.sources.some(({ name, steps }) => name === "Training" && steps.some((saved) => saved.step === step));
  const rows = runs.flatMap((run) => run.warnings.map(({ first, when, count, what, more, advice, earlier }) => el("div.warning",
    el("div.when",
      runs.length > 1 && el("div", named(run)),
      el("div", when.length > 1 ? `From ${when[0]} to ${when[1]}` : `At ${when[0]}`),
      count > 1 && el("div.dim", `shown ${whole(count)} times`),
      hasRollouts(run, first) && button("See the rollouts", () => openRollouts(run, first))),
    el("div",
      earlier.length > 0 && el("span.dim", `At ${when.at(-1)}: `), el("b", what), more && el("div", more), advice && el("div", advice),
      earlier.length > 0 && el("details",
        el("summary", earlier.length < count - 1 ? `Earlier, ${whole(earlier.length)} of ${whole(count - 1)} times` : "Earlier"),
        earlier.map(([at, text]) => el("div", el("span.dim", `At ${at}: `), text)))))));
  section.append(el("div",
    rows.length ? el("div.card", rows) : el("p.note", "There were none."),
    runs.filter((run) => run.moreWarnings).map((run) => el("p.note", named(run), `: warnings.jsonl has ${counted(run.moreWarnings, "more kind")}.`)),
  ));
}

function showTime(section, runs) {
  const bars = runs.filter((run) => Object.keys(run.time).length).map((run) => {
    const phases = Object.entries(run.time), total = sum(Object.values(run.time));
    const parts = phases.map(([name, seconds]) => {
      const part = painted(el("span"), PHASE_COLOURS[name]);
      part.style.width = `${(100 * seconds) / total}%`;
      return part;
    });
    return el("div.spent", el("div", named(run), " ", el("b", duration(total))), el("div.bar", parts),
      el("div.facts", phases.map(([name, seconds]) => el("span", painted(el("i.dot.square"), PHASE_COLOURS[name]),
        `${name} `, el("b", `${Math.round((100 * seconds) / total)}%`), el("span.dim", ` ${duration(seconds)}`)))));
  });
  const unmeasured = runs.some((run) => run.time.Evaluation) ? "Starting up and saving" : "Starting up, evaluating and saving";
  section.append(el("div", bars.length > 0 && el("div.card", bars),
    el("p.note", `${unmeasured} are not counted. In an asynchronous run, sampling counts only while training waits for it.`)));
}

function showSettings(section, runs) {
  const keys = unique(runs.flatMap((run) => Object.keys(run.settings)));
  // Runs of two kinds have different keys, which is no difference worth a row.
  const onlyOfAnotherKind = (run, key) => !runs.some((other) => other.settings.kind === run.settings.kind && key in other.settings);
  const differs = (key) => unique(runs.filter((run) => !onlyOfAnotherKind(run, key)).map((run) => run.settings[key])).length > 1;
  const grid = (shown) => table(["Setting", ...runs.map(named)],
    shown.map((key) => [el("code", key), ...runs.map((run) => el("code.value", run.settings[key] ?? "–"))]));
  const differing = keys.filter(differs);
  section.append(el("div",
    runs.length > 1 && (differing.length ? el("div.differing", el("p.note", "These differ between the runs."), grid(differing)) : el("p.note", "The runs have the same settings.")),
    el("details", el("summary", "All settings ", el("span.dim", keys.length)), grid(keys)),
  ));
}

{
  const part = (id) => document.getElementById(id), { made, fullStep, runs } = JSON.parse(part("data").textContent);
  runs.forEach((run, place) => (run.colour = COLOURS[place] ?? `hsl(${(place * 137) % 360} 55% 52%)`));
  document.title = visible(`${runs.map((run) => run.name).join(", ")} · rltrain report`);
  part("made").append(made);
  fill(part("runs"), runs.map(runCard));
  showCurves(part("curves"), runs);
  showTime(part("time"), runs);
  showWarnings(part("warnings"), runs, showSamples(part("rollouts"), runs, fullStep));
  showSettings(part("settings"), runs);
}
