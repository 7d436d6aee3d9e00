// Finds text in episodes, and marks it.

const literally = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
const isPrompt = ({ role }) => role === "prompt" || role === "rewritten";

/** How many characters two texts share at their starts, and how many at their ends. */
function sharedEnds(a, b) {
  const most = Math.min(a.length, b.length);
  let [head, tail] = [0, 0];
  while (head < most && a[head] === b[head]) head++;
  while (tail < most && a[a.length - 1 - tail] === b[b.length - 1 - tail]) tail++;
  return [head, tail];
}

/**
 * `hits` gives where a turn has the query, as [start, end]. What every prompt of the source begins or ends with, such
 * as a system prompt, would match every episode, so hits within it are only noted, in `passedOver`.
 */
function searching(query, source, texts) {
  if (!query) return { hits: () => [], finds: () => false };
  const prompts = unique(source.steps.flatMap(({ attempts }) => attempts.map(({ turns }) => texts[turns[0].text])));
  const ends = prompts.map((prompt) => sharedEnds(prompts[0], prompt));
  const shared = [0, 1].map((side) => least(ends, (pair) => pair[side])[side]);
  const pattern = new RegExp(literally(query), "gi"), search = { passedOver: false };
  search.hits = (turn) => {
    const text = texts[turn.text], all = [...text.matchAll(pattern)].map((found) => [found.index, found.index + found[0].length]);
    if (!isPrompt(turn)) return all;
    const [head, tail] = sharedEnds(prompts[0], text).map((length, side) => Math.min(length, shared[side]));
    const own = all.filter(([start, end]) => end > head && start < text.length - tail);
    search.passedOver ||= own.length < all.length;
    return own;
  };
  search.finds = ({ turns }) => turns.some((turn) => search.hits(turn).length);
  return search;
}

/** The text as nodes, with its `hits` marked and its `special` tokens dimmed. */
function marked(text, hits, special = []) {
  const tokens = special.length > 0 && new RegExp(`(${special.map(literally).join("|")})`);
  const dimmed = (part) => (tokens ? part.split(tokens) : [part]).map((piece, place) => (place % 2 ? el("span.special", piece) : piece));
  return [0, ...hits.flat()].map((start, place, bounds) => {
    const part = text.slice(start, bounds[place + 1]);
    return place % 2 ? el("mark", part) : dimmed(part);
  });
}
