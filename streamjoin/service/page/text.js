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

export function showTable(id, headings, rows, ifEmpty) {
  const cell = (tag) => (content) => {
    const made = element(tag, "", content);
    return Object.assign(made, { title: made.textContent });
  };
  const lines = rows.length
    ? [headings.map(cell("th")), ...rows.map((row) => row.map(cell("td")))]
    : [[element("td", "faint", ifEmpty)]];
  show(byId(id), lines.map((cells) => element("tr", "", ...cells)));
}

export const whole = (number) => number.toLocaleString("en");
export const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const bytes = (size) => (size < 1e6 ? `${Math.ceil(size / 1e3)} kB` : `${whole(Math.round(size / 1e5) / 10)} MB`);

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
export const moment = (milliseconds) => dates.format(milliseconds);
export const timeOfDay = (milliseconds) => moment(milliseconds).slice(11);

export async function ask(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(5000) });
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response.json();
}
