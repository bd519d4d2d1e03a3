// What the viewer has chosen. It lives in the URL, so that it outlasts a restart and can be shared.

const query = new URLSearchParams(location.search);

export const chosen = (name) => query.get(name);
export const chosenKeys = () => query.getAll("key");

// Each value is a text, a list of them, or null for none.
export function choose(changes) {
  for (const [name, value] of Object.entries(changes)) {
    query.delete(name);
    for (const each of [value ?? []].flat()) query.append(name, each);
  }
  history.replaceState(null, "", query.size ? `?${query}` : location.pathname);
}
