// The browser of rollouts, and of evaluations' responses.

const ROLES = { prompt: "Prompt", policy: "Policy", tool: "Tool result", environment: "Environment", rewritten: "New context", gap: "" };
const CUT_OFF = { length: "cut off at the token limit", turns: "out of turns", time: "out of time" };
const rank = (attempt) => attempt.reward ?? -Number.MAX_VALUE;
const ORDERS = {
  group: (a, b) => a.group - b.group || rank(b) - rank(a),
  "highest reward": (a, b) => rank(b) - rank(a),
  "lowest reward": (a, b) => rank(a) - rank(b),
  longest: (a, b) => b.tokens - a.tokens,
};

function episode(attempt, step, { texts, special }, search) {
  const facts = [
    ["reward", attempt.reward === undefined ? "unscored" : number(attempt.reward)],
    ["advantage", attempt.advantage], ...Object.entries(attempt.parts ?? {}), ["sampled tokens", attempt.tokens],
    ["step", whole(step)], ["group", String(attempt.group)], ["data row", String(attempt.row)],
  ].filter(([, value]) => value !== undefined && value !== null);
  return [
    el("div.facts",
      facts.map(([name, value]) => el("span", el("span.dim", `${name} `), el("b", typeof value === "number" ? number(value) : value))),
      troubles(attempt), attempt.rejected && el("span.badge", "not trained on: left out by the filter")),
    attempt.turns.map((turn) => el(`div.turn.${turn.role}`,
      el("div.role", ROLES[turn.role]),
      el("pre", marked(texts[turn.text], search.hits(turn), special)),
      (turn.calls ?? []).map((call) => el("div.call", el("span.role", "Tool call"), el("code", call))))),
  ];
}

function troubles(attempt) {
  return [CUT_OFF[attempt.stop_reason], attempt.failure].filter(Boolean).map((text) => el("span.badge.stopped", text));
}

/** For the list: the text around the first hit, or else the start of the last response. */
function preview({ turns }, texts, search) {
  const found = turns.find((turn) => search.hits(turn).length);
  if (!found) return texts[turns.findLast(({ role }) => role === "policy")?.text]?.slice(0, 120);
  const [[start, end]] = search.hits(found), from = Math.max(0, start - 10);
  return [from > 0 && "…", marked(texts[found.text].slice(from, end + 100), [[start - from, end - from]])];
}

/** Returns a function that opens a run's rollouts at a step. */
function showSamples(section, everyRun, fullStep) {
  const runs = everyRun.filter((run) => run.samples.sources.length), body = el("div");
  section.append(el("div", everyRun.map((run) => run.samples.notes.map((note) => el("p.note", named(run), `: ${note}`)))), body);
  const hasFullStep = ({ steps }) => steps.some(({ step }) => step === fullStep);
  const run = runs.find(({ samples }) => samples.sources.some(hasFullStep)) ?? runs[0];
  const view = { run, source: run?.samples.sources.find(hasFullStep)?.name, step: fullStep ?? Infinity, group: null, reward: null, order: "group", text: "" };
  const [menus, extent, elsewhere, list, detail] = [el("span.menus"), el("p.note.extent"), el("p.note.elsewhere"), el("div.card.list"), el("div.card.episode")];
  const matches = Object.assign(el("p.note.matches"), { role: "status" });
  detail.tabIndex = 0;

  function change(values, focus) {
    Object.assign(view, values);
    const { sources } = view.run.samples, source = sources.find(({ name }) => name === view.source) ?? sources[0];
    const shown = source.steps.find(({ step }) => step >= view.step) ?? source.steps.at(-1), { attempts } = shown;
    const groups = unique(attempts.map(({ group }) => group)).sort((a, b) => a - b);
    const rewards = unique(attempts.map(rank)).sort((a, b) => b - a);
    if (!groups.includes(view.group)) view.group = null;
    if (!rewards.includes(view.reward)) view.reward = null;
    const choice = (name, key, options, chosen = view[key]) => menu(name, options, chosen, (value) => change({ [key]: value }, name));
    const rewardText = (value) => (value === rank({}) ? "unscored" : number(value, 6));
    fill(menus, [
      runs.length > 1 && choice("Run", "run", runs.map((run) => [run, run.name])),
      choice("From", "source", sources.map(({ name }) => [name, name]), source.name),
      choice("Step", "step", source.steps.map(({ step }) => [step, whole(step)]), shown.step),
      choice("Group", "group", [[null, "all"], ...groups.map((group) => [group, String(group)])]),
      choice("Reward", "reward", [[null, "any"], ...rewards.map((value) => [value, rewardText(value)])]),
      choice("Order", "order", Object.keys(ORDERS).filter((name) => name !== "longest" || attempts[0].tokens).map((name) => [name, name])),
    ]);
    if (focus) menus.querySelector(`[name=${focus}]`).focus();
    fill(extent, [
      source.steps.length < source.saved && `Left out: ${whole(source.saved - source.steps.length)} of ${whole(source.saved)} saved steps; --step N adds one. `,
      shown.note,
    ]);
    const search = searching(view.text, source, view.run.samples.texts);
    listAttempts(shown, search);
    const others = source.steps.filter((other) => other !== shown && other.attempts.some(search.finds));
    fill(elsewhere, [others.length > 0 && "Other steps that have it: ", others.map(({ step }) => [button(whole(step), () => change({ step, group: null, reward: null }, "Step")), " "])]);
  }

  function listAttempts({ attempts, step }, search) {
    const { samples } = view.run;
    const matching = attempts.filter((attempt) =>
      (view.group ?? attempt.group) === attempt.group && (view.reward ?? rank(attempt)) === rank(attempt) &&
      (!view.text || search.finds(attempt))).sort(ORDERS[view.order]);
    fill(matches, [
      view.text && `Found in ${whole(matching.length)} of the ${whole(attempts.length)} shown of step ${whole(step)}.`,
      search.passedOver && " Text that all prompts share is not searched.",
    ]);
    const rewards = attempts.map(({ reward }) => reward).filter((reward) => reward !== undefined);
    const [low, high] = [rewards.reduce((a, b) => Math.min(a, b), 0), rewards.reduce((a, b) => Math.max(a, b), 0)];
    const rows = matching.map((attempt) => {
      const score = el("span.score", attempt.reward === undefined ? "none" : number(attempt.reward, 3));
      score.style.setProperty("--share", `${(100 * (attempt.reward - low)) / (high - low) || 0}%`);
      const turns = attempt.turns.filter(({ role }) => role === "policy").length;
      const row = button([score, el("span.said", preview(attempt, samples.texts, search)),
        troubles(attempt).length > 0 && el("span.badge.stopped", "!"),
        el("span.dim", `${turns > 1 ? `${turns} turns, ` : ""}group ${attempt.group}`)], () => {
        row.open();
        detail.scrollIntoView({ block: "nearest" });
      });
      // Only the open row is a stop for Tab. The arrow keys reach the others.
      row.open = () => {
        for (const other of rows) Object.assign(other, { ariaCurrent: other === row, tabIndex: other === row ? 0 : -1 });
        fill(detail, episode(attempt, step, samples, search)).scrollTop = 0;
        // A long prompt would fill the box.
        const wanted = detail.querySelector("mark") ?? detail.querySelector(".policy");
        if (wanted) detail.scrollTop = wanted.getBoundingClientRect().top - detail.getBoundingClientRect().top - detail.clientHeight * 0.4;
      };
      return row;
    });
    fill(list, rows).scrollTop = 0;
    if (rows.length) rows[0].open();
    else fill(detail, [el("p.note", "No rollout on this page matches.")]);
  }

  /** Brings the open episode's next hit into view or, after its last, the next episode's first. */
  function nextHit() {
    const hits = [...detail.querySelectorAll("mark")], place = hits.findIndex((hit) => hit.className === "current");
    if (place >= 0 && place === hits.length - 1) (list.querySelector("[aria-current=true]").nextSibling ?? list.firstChild).open();
    else if (place >= 0) hits[place].className = "";
    const hit = (place < hits.length - 1 && hits[place + 1]) || detail.querySelector("mark");
    if (hit) Object.assign(hit, { className: "current" }).scrollIntoView({ block: "center" });
  }

  list.onkeydown = (event) => {
    const next = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.open();
  };
  if (runs.length) {
    const search = input("Text", { type: "search", placeholder: "Enter: next hit" }, (text) => {
      change({ text });
      if (detail.querySelector("mark")) search.scrollIntoView({ block: "start" });
    });
    search.onkeydown = (event) => {
      if (event.key === "Enter") nextHit();
    };
    body.append(el("div.controls", menus), extent, el("div.controls", search, matches), el("div.browser", list, detail), elsewhere);
    change({});
  }
  return (run, step) => {
    change({ run, step, source: "Training", group: null, reward: null });
    section.scrollIntoView();
  };
}
