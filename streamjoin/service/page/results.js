// Follows a few keys of one output: a chart of one column, and each key's latest row.

import { ask, byId, element, moment, shape, show, showTable, timeOfDay } from "./text.js";

const COLOURS = ["#3b76f0", "#e8790c", "#18a058", "#d9408f", "#8b5cf6", "#0ea5b7", "#b59400", "#7c8798"];
const POINTS_KEPT = 300, HEIGHT = 250, LEFT = 52, RIGHT = 10, TOP = 8, BOTTOM = 24;
const STEPS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 10800, 21600, 43200].map((s) => s * 1e3);

// For each key, its rows by their time. An answer that was asked for an earlier one is dropped.
let following = { serial: 0, series: new Map() };
let job = { nodes: [] };

const inOrder = new Intl.Collator("en", { numeric: true }).compare;

function choices(id, names) {
  const select = byId(id), known = [...select.options].map(({ value }) => value);
  select.append(...names.filter((name) => !known.includes(name)).map((name) => new Option(name, name)));
  return select.value;
}

export async function showResults(state = job) {
  job = state;
  const asked = following, output = choices("output", job.nodes.flatMap((node) => node.outputs));
  const query = new URLSearchParams({ output, after: asked.serial, search: byId("search").value });
  for (const key of asked.series.keys()) query.append("key", key);
  const { serial, points } = await ask(`results?${query}`);
  if (asked !== following || serial < asked.serial) return;
  asked.serial = serial;
  for (const [key, time, json, retracted] of points.sort(([a], [b]) => inOrder(a, b))) {
    const rows = asked.series.get(key) ?? asked.series.set(key, new Map()).get(key);
    const row = JSON.parse(json);
    if (!retracted) rows.set(time, row);
    else if (rows.has(time) && Object.entries(row).every(([name, value]) => JSON.stringify(value) === JSON.stringify(rows.get(time)[name] ?? null))) rows.delete(time);
    if (!rows.size) asked.series.delete(key);
    if (rows.size > POINTS_KEPT) rows.delete(Math.min(...rows.keys()));
  }
  draw();
}

const isNumber = (value) => (typeof value === "number" || (typeof value === "string" && value.trim())) && Number.isFinite(+value);

// Whether a value is an epoch time, in any unit, within a year of the row's own.
const isTime = (value, time) => isNumber(value) && [1e3, 1, 1e-3, 1e-6].find((unit) => time > 1e11 && Math.abs(value * unit - time) < 3e10);

function draw() {
  const series = [...following.series].map(([key, rows], i) => ({
    key, colour: COLOURS[i], rows: [...rows].sort(([a], [b]) => a - b),
  })).sort((a, b) => inOrder(a.key, b.key));
  const latest = series.map(({ rows }) => rows.at(-1));
  const names = [...new Set(latest.flatMap(([, row]) => Object.keys(row)))];
  const keys = job.nodes.find((node) => node.outputs.includes(byId("output").value)).key;
  const measures = names.filter((name) => !keys.includes(name) && latest.some(([time, row]) => isNumber(row[name]) && !isTime(row[name], time)));
  // A count is seldom what people came to see.
  chart(series, choices("column", measures.sort((a, b) => (a === "count") - (b === "count"))));
  const listed = names.filter((name) => name !== "window_start");
  const rows = series.map(({ colour }, i) => {
    const swatch = element("span", "swatch"), [time, row] = latest[i];
    swatch.style.background = colour;
    return [swatch, ...listed.map((name) => cell(row[name], time, keys.includes(name)))];
  });
  showTable("latest", ["", ...listed], rows, "");
}

function cell(value, time, isKey) {
  if (typeof value === "number" && !isKey) {
    const unit = isTime(value, time);
    return unit ? moment(value * unit) : value.toLocaleString("en", Math.abs(value) < 1 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 2 });
  }
  return typeof value === "string" ? value : JSON.stringify(value ?? null);
}

function roundStep(span) {
  const power = 10 ** Math.floor(Math.log10(span));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= span);
}

function ticks(low, high, step) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.min(Math.floor(high / step) - first + 1, 20) }, (_, i) => (first + i) * step);
}

function chart(series, column) {
  const svg = byId("chart"), width = svg.clientWidth;
  const lines = series.map(({ rows }) => rows.filter(([, row]) => isNumber(row[column])).map(([time, row]) => [time, +row[column]]));
  if (!lines.flat().length) {
    const text = series.length ? "These results have no numbers to chart." : byId("search").value ? "No recent result has such a key." : "No results yet.";
    return show(svg, [shape("text", { x: 0, y: 20 }, text)]);
  }
  const [times, values] = [0, 1].map((axis) => lines.flat().map((point) => point[axis]));
  const end = Math.max(...times), start = Math.min(...times, end - 5e3);
  const least = Math.min(...values), most = Math.max(...values), margin = Math.max((most - least) * 0.06, Math.abs(most) * 1e-4) || 1;
  const low = least - margin, high = most + margin;
  const x = (time) => LEFT + ((time - start) / (end - start)) * (width - LEFT - RIGHT);
  const y = (value) => TOP + ((high - value) / (high - low)) * (HEIGHT - TOP - BOTTOM);
  const wanted = ((end - start) * 110) / width, step = STEPS.find((each) => each >= wanted) ?? Math.ceil(wanted / 864e5) * 864e5;
  const label = (time) => (step >= 864e5 ? moment(time).slice(0, 10) : step >= 216e5 ? moment(time).slice(5, 16) : timeOfDay(time).slice(0, step < 6e4 ? 8 : 5));
  const number = new Intl.NumberFormat("en", { notation: Math.max(high, -low) >= 1e5 ? "compact" : "standard", maximumSignificantDigits: 6 });
  show(svg, [
    ...ticks(low, high, roundStep((high - low) / 6)).flatMap((value) => [
      shape("line", { x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
      shape("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, number.format(value)),
    ]),
    ...ticks(start, end, step).filter((time) => x(time) < width - 30).map((time) => shape("text", { x: x(time), y: HEIGHT - 6, "text-anchor": "middle" }, label(time))),
    ...lines.flatMap((points, i) => {
      const { colour, key } = series[i];
      return [
        shape("polyline", { stroke: colour, points: points.map(([time, value]) => `${x(time)},${y(value)}`).join(" ") }, shape("title", {}, key)),
        ...points.slice(-1).map(([time, value]) => shape("circle", { cx: x(time), cy: y(value), r: 3, fill: colour })),
      ];
    }),
  ]);
}

function startOver() {
  following = { serial: 0, series: new Map() };
  showResults().catch(() => {}); // The next poll says that the worker is gone.
}

byId("column").addEventListener("change", draw);
byId("search").addEventListener("input", startOver);
byId("output").addEventListener("change", () => {
  byId("column").replaceChildren();
  startOver();
});
