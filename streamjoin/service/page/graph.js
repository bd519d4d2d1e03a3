// The job's steps in layers, across the page or down it. An edge that passes a layer has a lane of
// its own there, so it never runs behind a box.

import { cell, heading, withPlainCells } from "./cells.js";
import { choose, chosen } from "./choice.js";
import { ask, brief, byId, bytes, element, keyLabel, moment, outputLabel, pill, setText, shape, show, showTable, when, whole } from "./text.js";

const NARROWEST = 160, GAP = 36, SWEEPS = 4;

const graph = byId("graph"), svg = shape("svg", { "aria-hidden": "true" });
let boxes = new Map(), edges = [], layers = [], drawn = "";

function boxesOf(state) {
  const steps = state.nodes.map((node) => ({
    id: node.name,
    step: node.name,
    inputs: node.inputs,
    title: node.source ?? node.name,
    text: node.source ? node.text.slice(node.source.length + 2) || "input" : node.text,
    rate: node.rate,
    more: node.state !== null ? `state ${bytes(node.state)}` : node.heard && !node.rate ? `last at ${when(node.heard, state.now)}` : "",
    kind: node.source ? "end" : "",
  }));
  const outputs = state.outputs.map(({ name, step, rate, rows }) => ({
    id: `output ${name}`,
    step,
    inputs: [step],
    title: outputLabel(name),
    text: "output",
    rate,
    more: `${brief(rows)} in all`,
    kind: state.why.some(({ outputs, cause }) => outputs.includes(name) && cause !== "window") ? "end starved" : "end",
  }));
  return new Map([...steps, ...outputs].map((box) => [box.id, box]));
}

// Each edge is its places, one in each layer that it touches.
function layOut() {
  const places = new Map();
  layers = [];
  edges = [];
  const place = (depth, made) => {
    const added = { depth, element: made, before: [], after: [] };
    (layers[depth] ??= []).push(added);
    return added;
  };
  for (const { id, inputs } of boxes.values()) {
    const button = element("button", "node", element("b"), element("span", "faint"), element("span"));
    button.dataset.id = id;
    const depth = Math.max(-1, ...inputs.map((input) => places.get(input).depth)) + 1;
    places.set(id, place(depth, button));
    for (const from of new Set(inputs)) {
      const way = [places.get(from)];
      while (way.at(-1).depth + 1 < depth) way.push(place(way.at(-1).depth + 1, element("div", "lane")));
      way.push(places.get(id));
      way.slice(1).forEach((next, i) => (next.before.push(way[i]), way[i].after.push(next)));
      edges.push({ from, way });
    }
  }
  // Edges cross least when each place is near those that it is joined to.
  const position = (each) => (layers[each.depth].indexOf(each) + 0.5) / layers[each.depth].length;
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    const [side, order] = sweep % 2 ? ["after", layers.toReversed()] : ["before", layers];
    for (const layer of order) {
      const middle = (each) => each[side].reduce((total, other) => total + position(other), 0) / each[side].length || position(each);
      const middles = new Map(layer.map((each) => [each, middle(each)]));
      layer.sort((a, b) => middles.get(a) - middles.get(b));
    }
  }
  graph.replaceChildren(svg, ...layers.map((layer) => element("div", "layer", ...layer.map((each) => each.element))));
}

function drawEdges() {
  const down = (graph.parentElement.clientWidth + GAP) / layers.length - GAP < NARROWEST;
  graph.classList.toggle("down", down);
  const origin = graph.getBoundingClientRect(), point = (along, across) => (down ? `${across},${along}` : `${along},${across}`);
  const span = (place) => {
    const { left, top, width, height } = place.element.getBoundingClientRect(), x = left - origin.left, y = top - origin.top;
    return down ? { start: y, end: y + height, across: x + width / 2 } : { start: x, end: x + width, across: y + height / 2 };
  };
  show(svg, edges.map(({ from, way }) => {
    const spans = way.map(span);
    const curves = spans.slice(1).map(({ start, across }, i) => {
      const last = spans[i], middle = (last.end + start) / 2;
      return `${i ? "L" : "M"}${point(last.end, last.across)} C${point(middle, last.across)} ${point(middle, across)} ${point(start, across)}`;
    });
    return shape("path", { d: curves.join(" "), class: boxes.get(from).rate > 0 ? "flows" : "" });
  }));
}

export function showGraph(state) {
  boxes = boxesOf(state);
  const structure = JSON.stringify([...boxes.values()].map(({ id, inputs }) => [id, inputs]));
  if (structure !== drawn) layOut();
  drawn = structure;
  for (const button of graph.querySelectorAll(".node")) {
    const { title, text, rate, more, kind } = boxes.get(button.dataset.id);
    const numbers = [`${brief(rate)} rows/s`, more].filter(Boolean).map((each) => each.replaceAll(" ", "\xa0"));
    const parts = text.split(/(?<=[(=.])(?!\d)/).flatMap((part) => [part, element("wbr")]);
    setText(button.children[0], title);
    if (button.children[1].textContent !== text) button.children[1].replaceChildren(...parts);
    setText(button.children[2], numbers.join("\xa0· "));
    button.className = `node ${kind}`;
  }
  drawEdges();
}

export async function showStep() {
  const box = boxes.get(chosen("step"));
  byId("step").hidden = !box;
  for (const button of graph.querySelectorAll(".node")) button.ariaPressed = button.dataset.id === box?.id;
  if (!box) return;
  setText(byId("step-name"), `Latest rows of ${box.title}`);
  const answer = await ask("rows", { step: box.step }), rows = answer.rows.map(withPlainCells);
  if (box.id !== chosen("step")) return;
  const isEventTime = ([name]) => rows.every(({ time, cells }) => typeof cells[name] === "number" && Math.abs(cells[name] - time) <= 1);
  const timed = rows.some(({ time }) => time) && !answer.columns.some(isEventTime), retracts = rows.some((row) => row.retracts);
  // A stream may be keyed by a column that it no longer has.
  const keyed = rows.some(({ key }) => key) && !answer.columns.some(([, kind]) => kind === "key");
  const lines = rows.map((row) => [
    ...(timed ? [element("span", "faint", moment(row.time))] : []),
    ...(keyed ? [keyLabel(row.key)] : []),
    ...answer.columns.map((column) => cell(row, column)),
    ...(retracts ? [row.retracts ? pill("warn", "retracted") : ""] : []),
  ]);
  const headings = [...(timed ? ["event time"] : []), ...(keyed ? ["key"] : []), ...answer.columns.map(heading(rows)), ...(retracts ? [""] : [])];
  showTable("step-rows", headings, lines, "No row has left this step in this run.");
  setText(byId("step-note"), rows.length ? `the last ${whole(rows.length)}, newest first, with the columns that the job uses` : "");
}

function open(id) {
  choose({ step: id });
  byId("step-rows").replaceChildren();
  // The next poll says so if the worker is gone.
  showStep().then(() => id && byId("step").scrollIntoView({ block: "nearest" }), () => {});
}

graph.addEventListener("click", ({ target }) => {
  const id = target.closest(".node")?.dataset.id;
  if (id) open(id === chosen("step") ? null : id);
});
byId("step-close").addEventListener("click", () => open(null));
addEventListener("resize", drawEdges);
