// Building the page, and calling the API. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function format(value) {
  if (value === null || value === undefined) return "–";
  if (typeof value !== "number") return value;
  const precision = Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en", precision);
}

export function fillTable(table, headings, rows, ifEmpty) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", format(cell))));
  const body = rows.map((cells) => row("td", cells));
  if (rows.length) table.replaceChildren(row("th", headings), ...body);
  else table.replaceChildren(element("caption", "quiet", ifEmpty));
  return body;
}

export function showProblem(place, error) {
  place.hidden = !error;
  place.textContent = error ? error.message : "";
}

export async function get(path, parameters = {}) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`v1/${path}?${new URLSearchParams(parameters)}`, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(30_000),
  }).catch((cause) => {
    throw new Error(`The buffer does not answer (${cause.message}).`);
  });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error.message), { status: response.status });
  return body;
}
