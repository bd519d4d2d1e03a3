// Making elements and words. Whatever comes from the job enters the page as text, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Leaves alone what has not changed, so that it can be selected and copied.
export function show(parent, children) {
  const present = [...parent.children];
  children.forEach((child, i) => {
    if (!present[i]) parent.append(child);
    else if (!child.isEqualNode(present[i])) present[i].replaceWith(child);
  });
  present.slice(children.length).forEach((child) => child.remove());
}

export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

// The heading of a column of figures, which are set to the right.
export const figures = (text) => ({ text, className: "right" });

export function showTable(id, headings, rows, ifEmpty) {
  const cell = (tag) => (content, i) => {
    const made = element(tag, headings[i].className ?? "", content);
    return Object.assign(made, { title: made.textContent });
  };
  const lines = rows.length
    ? [headings.map((each) => each.text ?? each).map(cell("th")), ...rows.map((row) => row.map(cell("td")))]
    : [[element("td", "faint", ifEmpty)]];
  show(byId(id), lines.map((cells) => element("tr", "", ...cells)));
}

export const whole = (number) => number.toLocaleString("en");
export const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (items, name) => items.reduce((total, item) => total + (item[name] ?? 0), 0);
export const pill = (tone, text) => element("span", `pill ${tone}`, text);
export const keyLabel = (key) => key.replaceAll("\x1f", ", ");
export const outputLabel = (name) => (name === "-" ? "standard output" : name.replace(/^kafka:.*\//, ""));

export function bytes(size) {
  if (size < 1e6) return `${Math.ceil(size / 1e3)} kB`;
  return size < 1e9 ? `${whole(Math.round(size / 1e5) / 10)} MB` : `${whole(Math.round(size / 1e8) / 10)} GB`;
}

export function lasting(milliseconds) {
  const units = [["d", 864e5], ["h", 36e5], ["min", 6e4], ["s", 1e3]];
  const [name, size] = units.find(([, size]) => Math.abs(milliseconds) >= size) ?? units.at(-1);
  return `${Math.round((milliseconds / size) * 10) / 10} ${name}`;
}

// Swedish writes dates as ISO 8601 does.
let dates = new Intl.DateTimeFormat("sv");
export function useZone(timeZone) {
  dates = new Intl.DateTimeFormat("sv", { timeZone, dateStyle: "short", timeStyle: "medium" });
}
export const zone = () => dates.resolvedOptions().timeZone;
export const moment = (milliseconds) => dates.format(milliseconds);
export const timeOfDay = (milliseconds) => moment(milliseconds).slice(11);
export const when = (time, now) => (moment(time).slice(0, 10) === moment(now ?? 0).slice(0, 10) ? timeOfDay(time) : moment(time));

export async function ask(path, query = []) {
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(8000) });
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response.json();
}
