// Choosing the keys to follow. With none chosen, the page follows the first few that are alive.

import { choose, chosenKeys } from "./choice.js";
import { ask, byId, element, keyLabel, moment, setText, show, whole } from "./text.js";

export const MOST_KEYS = 16;

const search = byId("search"), menu = byId("menu");
let output = null, listed = { keys: [] }, current = 0, listing = Promise.resolve(), asked = 0, changed = () => {};

export function onPick(listener) {
  changed = listener;
}

function pick(keys) {
  choose({ key: keys });
  drawPicker();
  changed();
}

function toggle(key) {
  const keys = chosenKeys();
  if (keys.includes(key)) pick(keys.filter((each) => each !== key));
  else if (keys.length < MOST_KEYS) pick([...keys, key]);
}

function drawPicker() {
  const keys = chosenKeys();
  const chips = keys.map((key) => Object.assign(element("button", "chip", keyLabel(key)), { value: key, ariaLabel: `Remove ${keyLabel(key)}` }));
  show(byId("chips"), keys.length ? [...chips, element("button", "plain", "Clear")] : []);
  current = Math.max(Math.min(current, listed.keys.length - 1), 0);
  show(byId("options"), listed.keys.map(({ key, last, alive }, i) => {
    const option = element("li", i === current ? "current" : "", element("span", "", keyLabel(key)));
    if (!alive) option.append(element("span", "faint", `none since ${moment(last).slice(0, 16)}`));
    return Object.assign(option, { id: `option-${i}`, role: "option", ariaSelected: keys.includes(key) });
  }));
  search.setAttribute("aria-activedescendant", listed.keys.length ? `option-${current}` : "");
  const more = listed.matching > listed.keys.length ? `${listed.keys.length} of ${whole(listed.matching)}: type to find the others.` : "";
  setText(byId("menu-note"), keys.length >= MOST_KEYS ? `The chart takes up to ${MOST_KEYS} keys.` : listed.matching === 0 ? "No recent result has such a key." : more);
}

async function list() {
  const turn = ++asked, answer = await ask("keys", { output, search: search.value.trim() });
  if (turn !== asked) return;
  listed = answer;
  drawPicker();
}

export function showPicker(ofOutput) {
  output = ofOutput;
  drawPicker();
  // A list that changed under the pointer would make it pick the wrong key.
  if (!menu.hidden && !listed.keys.length) open();
}

function open() {
  menu.hidden = false;
  search.ariaExpanded = true;
  current = 0;
  // The next poll says so if the worker is gone.
  if (output !== null) listing = list().catch(() => {});
}

function close() {
  menu.hidden = true;
  search.ariaExpanded = false;
}

search.addEventListener("focus", open);
search.addEventListener("click", () => menu.hidden && open());
search.addEventListener("input", open);
search.addEventListener("blur", close);
search.addEventListener("keydown", async (event) => {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Escape") close();
  if (move) {
    event.preventDefault();
    if (menu.hidden) return open();
    current += move;
    drawPicker();
    byId(`option-${current}`)?.scrollIntoView({ block: "nearest" });
  }
  if (event.key === "Enter" && !menu.hidden) {
    search.select();
    await listing;
    if (listed.keys[current]) toggle(listed.keys[current].key);
  }
});
// The box keeps the focus, so that the list stays open for the next key.
menu.addEventListener("mousedown", (event) => event.preventDefault());
menu.addEventListener("click", ({ target }) => {
  const option = target.closest("li");
  if (!option) return;
  current = [...option.parentElement.children].indexOf(option);
  toggle(listed.keys[current].key);
});
byId("chips").addEventListener("click", ({ target }) => {
  if (target.matches(".chip")) toggle(target.value);
  else if (target.matches("button")) pick([]);
});
