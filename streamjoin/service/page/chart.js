// One line for each key, over event time, drawn by uPlot.

import { byId, element, keyLabel, moment, setText, showTable, timeOfDay, zone } from "./text.js";

const COLOURS = ["#3b76f0", "#e8790c", "#18a058", "#d9408f", "#8b5cf6", "#0ea5b7", "#b59400", "#7c8798"];
const HEIGHT = 250, FONT = "11px system-ui, sans-serif", NEAR_PIXELS = 16;

const holder = byId("chart"), ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: FONT });
let plot = null, lines = [], drawn = "";

const colourOf = (slot) => COLOURS[slot % COLOURS.length];

export function swatch(slot) {
  const made = element("span", slot < COLOURS.length ? "swatch" : "swatch dashed");
  made.style.color = colourOf(slot);
  return made;
}

// A regular line breaks where one point is missing, and an irregular one at an unusual pause.
function withGaps(points) {
  const steps = points.slice(1).map(({ time }, i) => time - points[i].time).sort((a, b) => a - b);
  const quantile = (share) => steps[Math.floor((steps.length - 1) * share)];
  const longest = quantile(0.75) <= 1.2 * quantile(0.25) ? 1.6 * quantile(0.75) : 5 * quantile(0.75);
  const broken = points.flatMap((point, i) => {
    const before = points[i - 1]?.time ?? point.time;
    return point.time - before > longest ? [{ time: (before + point.time) / 2, value: null }, point] : [point];
  });
  return [broken.map(({ time }) => time), broken.map(({ value }) => value)];
}

// In uPlot's table, null is a gap, and undefined a time that only other lines have.
function dots(chart, series) {
  const own = chart.data[series].flatMap((value, i) => (value === undefined ? [] : [{ i, value }]));
  const alone = (n) => (own[n - 1]?.value ?? null) === null && (own[n + 1]?.value ?? null) === null;
  return own.filter(({ value }, n) => value !== null && (alone(n) || n === own.length - 1)).map(({ i }) => i);
}

function valueLabels(_, ticks, __, ___, step) {
  const size = Math.max(...ticks.map(Math.abs));
  const digits = Math.min(Math.max(Math.floor(Math.log10(size || 1)) - Math.floor(Math.log10(step)) + 2, 1), 17);
  const notation = size >= 1e15 || size < 1e-4 ? "scientific" : size >= 1e6 && digits <= 6 ? "compact" : "standard";
  return ticks.map(new Intl.NumberFormat("en", { notation, maximumSignificantDigits: digits }).format);
}

function timeLabels(_, ticks, __, ___, step) {
  if (step >= 864e5) return ticks.map((time) => moment(time).slice(0, 10));
  const day = (time) => moment(time).slice(0, 10);
  return ticks.map((time, i) => timeOfDay(time).slice(0, step < 6e4 ? 8 : 5) + (i && day(time) === day(ticks[i - 1]) ? "" : `\n${day(time)}`));
}

function showHover(chart) {
  const { left } = chart.cursor, tip = byId("hover");
  const distance = ({ time }) => Math.abs(chart.valToPos(time, "x") - left);
  const nearest = (points) => points.filter(({ value }) => value !== null).reduce((a, b) => (a && distance(a) <= distance(b) ? a : b), null);
  const found = left < 0 ? [] : lines.map((line) => ({ line, ...nearest(line.points) })).filter((each) => "time" in each);
  const closest = Math.min(...found.map(distance)), near = found.filter((each) => distance(each) <= closest + NEAR_PIXELS);
  tip.hidden = !near.length;
  if (tip.hidden) return;
  const rows = near.map(({ line, time, text }) => [element("span", "", swatch(line.slot), keyLabel(line.key)), element("b", "", text), element("span", "faint", timeOfDay(time))]);
  showTable("hover", [moment(near[0].time).slice(0, 10), "", ""], rows, "");
  const x = chart.over.offsetLeft + left;
  tip.style.left = `${Math.max(x + 14 + tip.offsetWidth > holder.clientWidth ? x - 14 - tip.offsetWidth : x + 14, 0)}px`;
}

function options() {
  const axis = { font: FONT, stroke: () => getComputedStyle(holder).color, ticks: { show: false } };
  const grid = { width: 1, stroke: () => getComputedStyle(holder).borderTopColor };
  const widest = (labels) => Math.max(0, ...(labels ?? []).map((label) => ruler.measureText(label).width));
  return {
    width: holder.clientWidth,
    height: HEIGHT,
    ms: 1,
    padding: [10, 34, 0, 0],
    tzDate: (time) => uPlot.tzDate(new Date(time), zone()),
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    scales: {
      x: { range: (_, first, last) => [Math.min(first, last - 5e3), last] },
      y: {
        range(_, least, most) {
          const margin = Math.max((most - least) * 0.06, Math.abs(most) * 1e-9);
          const room = most > least ? margin : Math.abs(most) * 0.01 || 1;
          return [least - room, most + room];
        },
      },
    },
    axes: [
      { ...axis, grid: { show: false }, size: 36, space: 80, values: timeLabels },
      { ...axis, grid, space: 36, values: valueLabels, size: (_, labels) => Math.max(Math.ceil(widest(labels)) + 12, 36) },
    ],
    series: [{}, ...lines.map(({ slot }) => ({
      stroke: colourOf(slot),
      width: 1.8,
      dash: slot < COLOURS.length ? [] : [7, 4],
      points: { show: true, filter: dots, size: 6, fill: colourOf(slot) },
    }))],
    hooks: { setCursor: [showHover] },
  };
}

// Each line has a key, a slot for its colour, and points of a time, a value and its text.
export function showChart(given, ifEmpty) {
  lines = given.filter(({ points }) => points.some(({ value }) => value !== null));
  setText(byId("no-chart"), lines.length ? "" : ifEmpty);
  const slots = lines.map(({ slot }) => slot).join();
  if (slots !== drawn) {
    plot?.destroy();
    plot = null;
    byId("hover").hidden = true;
  }
  drawn = slots;
  if (!lines.length) return;
  const table = uPlot.join(lines.map(({ points }) => withGaps(points)));
  if (plot) plot.setData(table);
  else plot = new uPlot(options(), table, holder);
}

new ResizeObserver(() => plot?.setSize({ width: holder.clientWidth, height: HEIGHT })).observe(holder);
