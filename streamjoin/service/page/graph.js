// The job's steps from left to right, each with its rate and state.

import { brief, byId, bytes, element, shape, show } from "./text.js";

const HEIGHT = 82, ROW = 92, GAP = 48, NARROWEST = 150, WIDEST = 270;

function boxesOf(state, rate) {
  const steps = state.nodes.map((node) => ({
    id: `step ${node.name}`,
    inputs: node.inputs.map((name) => `step ${name}`),
    title: node.source ?? node.name,
    text: node.source ? node.text.slice(node.source.length + 2) || "input" : node.text,
    rate: rate((each) => each.nodes.find(({ name }) => name === node.name).rows),
    more: node.state === null ? "" : ` · state ${bytes(node.state)}`,
    kind: node.source ? "end" : "",
  }));
  const outputs = state.nodes.flatMap((node) =>
    node.outputs.map((name) => ({
      id: `output ${name}`,
      inputs: [`step ${node.name}`],
      title: name === "-" ? "standard output" : name.replace(/^kafka:.*\//, ""),
      text: "output",
      rate: rate((each) => each.rows_out[name]),
      more: ` · ${brief(state.rows_out[name])} in all`,
      kind: state.why.some(({ output, cause }) => output === name && cause !== "window") ? "end starved" : "end",
    })),
  );
  return new Map([...steps, ...outputs].map((box) => [box.id, box]));
}

export function showGraph(state, rate) {
  const boxes = boxesOf(state, rate), columns = [], graph = byId("graph");
  for (const box of boxes.values()) {
    box.depth = Math.max(-1, ...box.inputs.map((id) => boxes.get(id).depth)) + 1;
    (columns[box.depth] ??= []).push(box);
  }
  const room = (graph.parentElement.clientWidth + GAP) / columns.length - GAP;
  const width = Math.floor(Math.min(Math.max(room, NARROWEST), WIDEST));
  const rows = Math.max(...columns.map((column) => column.length));
  for (const column of columns) {
    column.forEach((box, i) => {
      box.x = box.depth * (width + GAP);
      box.y = (i + (rows - column.length) / 2) * ROW;
    });
  }
  const edges = [...boxes.values()].flatMap((to) =>
    to.inputs.map((id) => {
      const from = boxes.get(id), x = from.x + width, y = from.y + HEIGHT / 2, end = to.y + HEIGHT / 2;
      const d = `M${x},${y} H${to.x - GAP} C${to.x - GAP / 2},${y} ${to.x - GAP / 2},${end} ${to.x},${end}`;
      return shape("path", { d, class: from.rate > 0 ? "flows" : "" });
    }),
  );
  const nodes = [...boxes.values()].map((box) => {
    const lines = [["b", "", box.title], ["span", "faint", box.text], ["span", "", `${brief(box.rate)} rows/s${box.more}`]];
    const node = element("div", `node ${box.kind}`, ...lines.map((line) => element(...line)));
    Object.assign(node.style, { left: `${box.x}px`, top: `${box.y}px`, width: `${width}px`, height: `${HEIGHT}px` });
    return Object.assign(node, { title: `${box.title}: ${box.text}` });
  });
  graph.style.width = `${columns.length * (width + GAP) - GAP}px`;
  graph.style.height = `${(rows - 1) * ROW + HEIGHT}px`;
  show(graph, [shape("svg", {}, ...edges), ...nodes]);
}
