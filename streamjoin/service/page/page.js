// Asks the worker once a second, while the page is in view.

import { showGraph } from "./graph.js";
import { showResults } from "./results.js";
import { ask, brief, byId, element, lasting, moment, show, showTable, timeOfDay, useZone, whole } from "./text.js";

const RATES_OVER = 10;
let history = [];

function rate(count) {
  const first = history[0], last = history.at(-1);
  return first === last ? 0 : Math.max(count(last) - count(first), 0) / (last.seconds - first.seconds);
}

const notice = (tone, title, text) => element("div", `notice ${tone}`, element("b", "", `${title} `), element("span", "", text));
const pill = (tone, text) => element("span", `pill ${tone}`, text);

function showRole(tone, text) {
  byId("role").className = `pill ${tone}`;
  if (byId("role").textContent !== text) byId("role").textContent = text;
}

function showHeading(state) {
  document.title = `${state.job} · streamjoin`;
  byId("job").textContent = state.job;
  const tasks = state.parallelism > 1 && state.tasks.length ? ` · task ${state.tasks.join(", ")} of ${state.parallelism}` : "";
  byId("worker").textContent = `${state.worker}${tasks} · up ${lasting(Math.floor(state.seconds) * 1e3)} · times in ${state.timezone}`;
  showRole(state.problem ? "bad" : state.role === "running" ? "good" : "info", state.problem ? "stuck" : state.role);
  const notices = state.why.map(({ output, task, cause, text }) => {
    const which = (Object.keys(state.rows_out).length > 1 ? ` to ${output}` : "") + (state.parallelism > 1 ? ` from task ${task}` : "");
    return notice(cause === "window" ? "info" : "warn", `No output${which}:`, text);
  });
  if (state.problem) notices.unshift(notice("bad", "Stuck:", state.problem));
  if (state.role === "standing by") notices.push(notice("info", "Standing by:", "other workers have this job's tasks, and this one takes over if one stops."));
  show(byId("notices"), notices);
}

function showFigures(state) {
  const out = (each) => Object.values(each.rows_out).reduce((a, b) => a + b);
  const share = state.rejected / state.rows_in || 0, behind = state.now - state.watermark;
  const delay = state.now === null ? "" : `${lasting(Math.abs(behind))} ${behind < 0 ? "ahead of" : "behind"} the clock`;
  const figures = [
    ["Rows in", `${brief(rate((each) => each.rows_in))}/s`, `${whole(state.rows_in)} in all`],
    ["Rows out", `${brief(rate(out))}/s`, `${whole(out(state))} in all`],
    ["Rejected", whole(state.rejected), `${share && share < 1e-4 ? "under 0.01" : +(share * 100).toFixed(2)}% of rows in`, share >= 0.01 ? "warn" : ""],
    ...(state.horizon ? [["Retracted", whole(state.retracted), `for ${whole(state.late)} late rows; history of ${lasting(state.horizon)}`]] : []),
    ["Lag", brief(state.lag), "messages not yet read"],
    state.watermark === null ? ["Watermark", "none yet", ""] : ["Watermark", timeOfDay(state.watermark), delay],
  ];
  show(byId("figures"), figures.map(([name, figure, note, tone = ""]) =>
    element("div", "", element("dt", "", name), element("dd", `figure ${tone}`, figure), element("dd", "faint", note))));
}

function showTables(state) {
  const when = (time) => (Math.abs(state.now - time) < 432e5 ? timeOfDay(time) : moment(time));
  const partitions = state.partitions.map(({ source, number, time, lag, idle, holds }) => [
    source, String(number), time === null ? "no rows yet" : when(time), whole(lag),
    holds ? pill("info", "holds the watermark") : idle ? pill("faint", "idle") : "",
  ]);
  showTable("partitions", ["input", "partition", "event time", "lag", ""], partitions, "This worker reads none.");
  byId("more").textContent = state.more_partitions ? `the slowest; ${whole(state.more_partitions)} more are not shown` : "";
  const rejects = state.rejects.map(({ reason, source, operator, position, raw }) => {
    const place = position === null ? "" : typeof position === "object" ? ` ${position.partition}@${position.offset}` : ` line ${position}`;
    return [element("span", "warn", reason), (source ?? operator) + place, element("code", "", raw)];
  });
  showTable("rejects", ["reason", "from", "row"], rejects, "No row has been rejected.");
  byId("place").textContent = rejects.length ? `all are in ${state.rejects_place}` : "";
}

async function refresh() {
  const state = await ask("overview"), last = history.at(-1);
  // Another run, perhaps of another job, now has this port.
  if (last && (last.worker !== state.worker || last.seconds > state.seconds)) return location.reload();
  history = [...history.slice(-RATES_OVER), state];
  useZone(state.timezone);
  showHeading(state);
  showFigures(state);
  showGraph(state, rate);
  showTables(state);
  await showResults(state);
}

for (;;) {
  if (!document.hidden) {
    const answered = await refresh().then(() => true, console.warn);
    document.querySelector("main").classList.toggle("stale", !answered);
    if (!answered) {
      showRole("bad", "no answer");
      show(byId("notices"), [notice("bad", "The worker does not answer.", "This is what it said last; the page keeps trying.")]);
    }
  }
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
