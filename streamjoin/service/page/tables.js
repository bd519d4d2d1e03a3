// The sections under the results: inputs, outputs, rejects, and state and corrections.

import { byId, bytes, counted, element, figures, lasting, outputLabel, pill, setText, show, showTable, when, whole } from "./text.js";

function showInputs(state) {
  const several = state.parallelism > 1;
  const rows = state.partitions.map(({ source, number, task, time, lag, idle, holds }) => [
    source, String(number), ...(several ? [String(task)] : []), time === null ? "none yet" : when(time, state.now), whole(lag),
    holds ? pill("info", "holds the watermark") : idle ? pill("faint", "idle") : "",
  ]);
  showTable("partitions", ["input", "partition", ...(several ? ["task"] : []), "event time", figures("lag"), ""], rows, "None is being read.");
  setText(byId("more"), state.more_partitions ? `the slowest; ${whole(state.more_partitions)} more are not shown` : "");
}

function showOutputs(state) {
  const deliveries = new Map(Object.entries(state.deliveries));
  // A topic or a file has its rows once they are committed, and so has no lag.
  const lagOf = ({ waiting, lag, down } = {}) =>
    waiting === undefined ? "–" : element("span", down ? "warn" : "", waiting ? `${counted(waiting, "row")}, ${lasting(lag * 1e3)}` : "none");
  const rows = state.outputs.map(({ name, place, rows, retracted }) =>
    [outputLabel(name), whole(rows), whole(retracted), lagOf(deliveries.get(name)), element("span", "faint", place)]);
  showTable("outputs", ["output", figures("rows"), figures("retracted"), figures("lag"), "destination"], rows, "");
  const corrected = state.outputs.filter(({ retracted, advice }) => retracted && advice);
  show(byId("advice"), corrected.map(({ name, advice }) => element("p", "", `${outputLabel(name)}: ${advice}.`)));
}

function origin({ source, operator, position }) {
  if (position === null) return source ?? operator;
  if (typeof position !== "object") return `${source} line ${position}`;
  return "file" in position ? `${position.file} line ${position.line}` : `${source} ${position.partition}@${position.offset}`;
}

function showRejects(state) {
  const reasons = state.rejects.map(({ reason, count, latest }) => {
    const last = latest.length ? ` · last ${lasting(Math.max(Math.round(state.clock - latest[0].at), 0) * 1e3)} ago` : "";
    const title = element("p", "", element("b", "warn", reason), element("span", "", element("b", "", whole(count)), element("span", "faint", last)));
    const examples = latest.map((row) => element("div", "", element("span", "faint", `${origin(row)}${row.reason === reason ? "" : row.reason.slice(reason.length)} `), element("code", "", row.raw)));
    return { title, examples };
  });
  // Part by part, so that a row can be selected and copied while the counts move on.
  const holder = byId("rejects");
  if (!reasons.length) show(holder, [element("p", "faint", "No row has been rejected.")]);
  else if (holder.querySelectorAll(".reject").length !== reasons.length) holder.replaceChildren(...reasons.map(() => element("div", "reject")));
  reasons.forEach(({ title, examples }, i) => show(holder.children[i], [title, ...examples]));
  setText(byId("place"), reasons.length ? `all are in ${state.rejects_place}` : "");
}

function showState(state) {
  const rows = state.nodes.filter((node) => node.state !== null).map((node) => [node.name, bytes(node.state), node.spilled ? bytes(node.spilled) : "–", whole(node.late)]);
  showTable("state", ["step", figures("state"), figures("on disk"), figures("late rows counted")], rows, "No step keeps state.");
  const notes = rows.length ? [`A worker keeps up to ${bytes(state.max_state)} of state in memory (--max-state).`] : [];
  if (state.corrections) {
    const { correct_for, horizon, history, budget } = state.corrections, short = horizon < correct_for ? `, of the ${lasting(correct_for)} asked for` : "";
    notes.push(`Rows up to ${lasting(horizon)} behind the watermark correct the results${short}.`, `History takes ${bytes(history)} of ${bytes(budget)} (--correct-budget), mostly on disk.`);
  } else if (rows.length && state.partitions.length) notes.push("Late rows do not correct the results.");
  show(byId("history"), notes.map((note) => element("p", "", note)));
}

export function showTables(state) {
  showInputs(state);
  showOutputs(state);
  showRejects(state);
  showState(state);
}
