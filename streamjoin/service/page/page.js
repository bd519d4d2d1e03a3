// Asks the worker once a second, while the page is in view, and says how the job is doing.

import { showGraph, showStep } from "./graph.js";
import { showResults } from "./results.js";
import { showTables } from "./tables.js";
import { ask, brief, byId, bytes, counted, element, lasting, moment, outputLabel, setText, show, sum, timeOfDay, useZone, whole } from "./text.js";

let run = null;

const tasksOf = (tasks) => `task${tasks.length > 1 ? "s" : ""} ${tasks.join(", ")}`;
// The log has times in UTC, and the page in the job's zone.
const inZone = (text) => text.replace(/\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\+00:00/g, (time) => moment(Date.parse(time)));

// The gravest first. The first that has a `status` gives the job's.
function noticesOf(state) {
  const notices = [], [own] = state.workers, add = (tone, status, title, text) => notices.push({ tone, status, title, text });
  const on = (worker) => (worker === own ? "" : ` on ${worker.name}`);
  for (const each of state.workers) {
    if (each.outage) add("bad", "waiting for Kafka", `Waiting for Kafka${on(each)}:`, `${each.outage}. The job goes on when it is back.`);
    else if (each.problem && !each.waits.length) add("bad", "stuck", `Stuck${on(each)}:`, each.problem);
    for (const wait of each.waits) add("bad", "waiting", `Waiting${on(each)}`, `${wait.replace("waiting ", "")}. The job keeps trying.`);
  }
  for (const each of state.workers) {
    if (each.compiling) add("info", "compiling", `Compiling kernels${on(each)}:`, "rows wait until that is done. Kernels are kept for later runs.");
    else if (each.role === "recovering") add("info", "recovering", `Recovering${on(each)}:`, "a task is loading its state, and repeating its last steps.");
  }
  if (state.missing.length && own.role !== "starting") {
    const cause = state.refusal ?? "its worker is starting, has stopped, or runs without --http";
    add("warn", "partly known", `No word of ${tasksOf(state.missing)}:`, `${own.outage ? "workers reach each other through Kafka" : cause}. The figures have what was last heard of it.`);
  }
  for (const { outputs, tasks, cause, text } of own.outage ? [] : state.why) {
    const to = outputs.length < state.outputs.length ? ` to ${outputs.map(outputLabel).join(", ")}` : "";
    const from = tasks.length < state.parallelism ? ` from ${tasksOf(tasks)}` : "";
    if (cause === "silence") add("warn", "no input", `No input${to.replace("to", "for")}:`, inZone(text));
    else add(cause === "window" ? "info" : "warn", cause === "window" ? null : "no output", `No output${to}${from}:`, inZone(text));
  }
  if (own.role === "standing by") add("info", null, "Standing by:", "other workers have this job's tasks, and this one takes over if one stops.");
  return notices;
}

function showNotices(notices, tone, status) {
  ({ tone, status } = notices.find((each) => each.status) ?? { tone, status });
  byId("role").className = `pill ${tone}`;
  setText(byId("role"), status);
  show(byId("notices"), notices.map(({ tone, title, text }) => element("div", `notice ${tone}`, element("b", "", `${title} `), element("span", "", text))));
}

function showHeading(state) {
  document.title = `${state.job} · streamjoin`;
  setText(byId("job"), state.job);
  const [own] = state.workers, others = state.workers.length - 1;
  const workers = own.name + (others ? ` and ${counted(others, "other worker")}` : "") + (state.parallelism > 1 ? ` · ${state.parallelism} tasks` : "");
  setText(byId("worker"), `${workers} · up ${lasting(Math.floor(state.seconds) * 1e3)} · times in ${state.timezone}`);
  byId("worker").title = state.workers.map(({ name, tasks }) => `${name}: ${tasks.length ? tasksOf(tasks) : "no task"}`).join("\n");
  showNotices(noticesOf(state), ...(own.role === "starting" ? ["info", "starting"] : ["good", "running"]));
}

function showFigures(state) {
  const share = state.rejected / state.rows_in || 0, behind = state.now - state.watermark, spilled = sum(state.nodes, "spilled");
  const delay = state.now === null ? "" : `${lasting(Math.abs(behind))} ${behind < 0 ? "ahead" : "behind"}`;
  const figures = [
    ["Rows in", `${brief(state.rate_in)}/s`, `${whole(state.rows_in)} in all`],
    ["Rows out", `${brief(sum(state.outputs, "rate"))}/s`, `${whole(sum(state.outputs, "rows"))} in all`],
    ["Lag", brief(state.lag), "unread messages"],
    state.watermark === null ? ["Watermark", "none yet", ""] : ["Watermark", timeOfDay(state.watermark), delay],
    ["Rejected", whole(state.rejected), `${share && share < 1e-4 ? "< 0.01" : +(share * 100).toFixed(2)}% of rows`, share >= 0.01 ? "warn" : ""],
    ...(state.corrections ? [["Retracted", whole(sum(state.outputs, "retracted")), `horizon of ${lasting(state.corrections.horizon)}`]] : []),
    ...(state.nodes.some((node) => node.state !== null) ? [["State", bytes(sum(state.nodes, "state")), spilled ? `${bytes(spilled)} on disk` : "all in memory"]] : []),
  ];
  show(byId("figures"), figures.map(([name, figure, note, tone = ""]) =>
    element("div", "", element("dt", "", name), element("dd", `figure ${tone}`, figure), element("dd", "faint", note))));
}

let details = null;

async function refresh() {
  const state = await ask("overview");
  // Another run, perhaps of another job, now has this port.
  if ((run ??= state.run) !== state.run) return location.reload();
  useZone(state.timezone);
  showHeading(state);
  showFigures(state);
  showGraph(state);
  showTables(state);
  // Rows may take a while, as when a kernel is compiled for them, and must not hold the rest up.
  details ??= Promise.all([showResults(state), showStep()]).catch(console.warn).finally(() => (details = null));
}

for (;;) {
  if (!document.hidden) {
    const answered = await refresh().then(() => true, console.warn);
    document.querySelector("main").classList.toggle("stale", !answered);
    if (!answered) showNotices([{ tone: "bad", status: "no answer", title: "The worker does not answer.", text: "This is what it said last; the page keeps trying." }]);
  }
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
