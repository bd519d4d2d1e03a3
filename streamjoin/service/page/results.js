// Follows a few keys of one output: a chart of one column, and each key's latest row.

import { cell, heading, numberOf, spell, withPlainCells } from "./cells.js";
import { showChart, swatch } from "./chart.js";
import { choose, chosen, chosenKeys } from "./choice.js";
import { MOST_KEYS, onPick, showPicker } from "./picker.js";
import { ask, byId, element, keyLabel, outputLabel, setText, show, showTable, whole } from "./text.js";

const KEYS_UNASKED = 8, POINTS_KEPT = 300;

const inOrder = new Intl.Collator("en", { numeric: true }).compare;
// For each key, its colour's slot and its rows by their time; and how far each worker has told.
let following = { output: null, series: new Map(), kinds: new Map(), after: {} };
let job = null, turn = 0;

function offer(id, names, wanted, label = (name) => name) {
  show(byId(id), names.map((name) => new Option(label(name), name)));
  const name = names.includes(wanted) ? wanted : names[0];
  if (byId(id).value !== name) byId(id).value = name;
  return name;
}

function follow(keys) {
  const { series } = following;
  for (const key of series.keys()) if (!keys.includes(key)) series.delete(key);
  for (const key of keys.filter((each) => !series.has(each))) {
    const taken = [...series.values()].map(({ slot }) => slot);
    series.set(key, { slot: [...Array(MOST_KEYS).keys()].find((slot) => !taken.includes(slot)), rows: new Map() });
    following.after = {};
  }
}

function take(row) {
  const { rows } = following.series.get(row.key), standing = rows.get(row.time);
  if (!row.retracts) rows.set(row.time, row);
  else if (standing && Object.entries(row.cells).every(([name, value]) => standing.cells[name] === value)) rows.delete(row.time);
  if (rows.size > POINTS_KEPT) rows.delete(Math.min(...rows.keys()));
}

export async function showResults(state = job) {
  job = state;
  const own = ++turn, output = offer("output", job.outputs.map(({ name }) => name), chosen("output"), outputLabel);
  if (output !== following.output) following = { output, series: new Map(), kinds: new Map(), after: {} };
  showPicker(output);
  const known = await ask("keys", { output });
  if (own !== turn) return;
  const alive = known.keys.filter((each) => each.alive).slice(0, KEYS_UNASKED).map(({ key }) => key);
  // While a worker does not answer, its keys are not known to be gone.
  const unasked = job.missing.length && following.series.size && following.isUnasked ? [...following.series.keys()] : alive;
  const keys = chosenKeys().length ? [...new Set(chosenKeys())].slice(0, MOST_KEYS) : unasked;
  following.isUnasked = !chosenKeys().length;
  follow(keys);
  const answer = await ask("results", [["output", output], ["after", JSON.stringify(following.after)], ...keys.map((key) => ["key", key])]);
  if (own !== turn) return;
  following.after = answer.after;
  for (const [name, kind] of answer.columns) following.kinds.set(name, kind);
  answer.rows.map(withPlainCells).forEach(take);
  setText(byId("key-count"), known.count ? `${keys.length} of ${known.has_more ? "over " : ""}${whole(known.count)}` : "");
  draw();
}

function draw() {
  const { step } = job.outputs.find(({ name }) => name === following.output), { key } = job.nodes.find(({ name }) => name === step);
  const series = [...following.series]
    .map(([key, { slot, rows }]) => ({ key, slot, rows: [...rows.values()].sort((a, b) => a.time - b.time) }))
    .sort((a, b) => inOrder(a.key, b.key));
  const all = series.flatMap(({ rows }) => rows), columns = [...following.kinds];
  const measures = columns.filter(([name, kind]) => all.some((row) => numberOf(row.cells[name], kind) !== null)).map(([name]) => name);
  // A count is seldom what people came to see.
  const column = offer("column", measures.sort((a, b) => (a === "count") - (b === "count")), chosen("column")), kind = following.kinds.get(column);
  byId("column").parentElement.hidden = !measures.length;
  byId("picker").hidden = !key.length;

  const timed = all.some(({ time }) => time);
  const point = ({ time, cells }) => ({ time, value: numberOf(cells[column], kind), text: spell(cells[column], kind) });
  const none = series.length ? "These keys have no recent result." : "No results yet.";
  showChart(
    timed ? series.map((each) => ({ ...each, points: each.rows.map(point) })) : [],
    !all.length ? none : timed ? "These results have no numbers to chart." : "These results have no event time to chart them by.",
  );

  const listed = columns.filter(([name, kind]) => kind !== "key" && name !== "window_start");
  const lines = series.map(({ key, slot, rows }) => [
    element("span", "", swatch(slot), keyLabel(key)),
    ...listed.map((each, i) => (rows.length ? cell(rows.at(-1), each) : i ? "" : element("span", "faint", "no recent result"))),
  ]);
  showTable("latest", [key.join(", "), ...listed.map(heading(all))], all.length ? lines : [], "");
}

// The next poll says so if the worker is gone.
const refresh = () => job && showResults().catch(() => {});

onPick(refresh);
byId("column").addEventListener("change", ({ target }) => {
  choose({ column: target.value });
  draw();
});
byId("output").addEventListener("change", ({ target }) => {
  choose({ output: target.value, column: null });
  refresh();
});
