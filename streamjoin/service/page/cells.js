// A row's values. Each comes as JSON text, but a time as its epoch milliseconds.

import { element, figures, moment } from "./text.js";

const NUMBER = /^-?\d+(\.\d+)?([eE][-+]?\d+)?$/;

function unquoted(json) {
  try {
    return json.startsWith('"') ? JSON.parse(json) : json;
  } catch {
    return `${json.slice(1)}…`; // It was cut short.
  }
}

// Null for what cannot be charted. An undeclared column's quoted numbers count, as in the job.
export function numberOf(json, kind) {
  if (typeof json !== "string" || !(kind === "number" || kind === "any")) return null;
  const text = unquoted(json);
  return NUMBER.test(text) && Number.isFinite(+text) ? +text : null;
}

export function spell(json, kind) {
  if (json === undefined) return "";
  if (typeof json === "number") return moment(json);
  if (json.startsWith('"') || numberOf(json, kind) === null) return unquoted(json);
  if (/^-?\d+$/.test(json)) return BigInt(json).toLocaleString("en");
  const size = Math.abs(json);
  if (size && (size < 1e-6 || size >= 1e21)) return (+json).toExponential(3);
  return (+json).toLocaleString("en", size < 1 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 3 });
}

export const cell = (row, [name, kind]) => (name in row.cells ? spell(row.cells[name], kind) : element("span", "faint", "–"));

export const heading = (rows) => ([name, kind]) => (rows.some((row) => numberOf(row.cells[name], kind) !== null) ? figures(name) : name);

// A column may be named `constructor`.
export const withPlainCells = (row) => ({ ...row, cells: Object.assign(Object.create(null), row.cells) });
