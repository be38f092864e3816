// Building the page. Strings only ever become text nodes, never markup.

const GIST = 200; // Characters.

export const byId = (id) => document.getElementById(id);

// The page's policy lets a script set styles, but not through the attribute.
const setAttribute = (node, name, value) => (name === "style" ? (node.style.cssText = value) : node.setAttribute(name, value));

// `attributes` is a class name, or an object. An attribute or a child that is null or false is left out.
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  const named = typeof attributes === "string" ? { class: attributes || null } : attributes;
  const isGiven = (value) => value !== null && value !== undefined && value !== false;
  for (const [name, value] of Object.entries(named)) if (isGiven(value)) setAttribute(made, name, value);
  for (const child of children.flat(Infinity)) if (isGiven(child) && child !== "") made.append(child);
  return made;
}

// Like `replaceChildren`, but it leaves alone what has not changed. So a selection, the focus and an
// opened <details> all outlast a refresh. Nodes are reused, so none may have a listener of its own.
export function update(parent, ...children) {
  patch(parent, element("div", "", children));
}

function patch(old, wanted) {
  const [have, want] = [[...old.childNodes], [...wanted.childNodes]];
  have.slice(want.length).forEach((node) => node.remove());
  want.forEach((node, place) => {
    const there = have[place];
    if (!there) old.append(node);
    else if (there.nodeName !== node.nodeName) there.replaceWith(node);
    else if (node.nodeType === Node.TEXT_NODE) there.data === node.data || (there.data = node.data);
    else {
      for (const name of new Set([...there.getAttributeNames(), ...node.getAttributeNames()])) {
        if (name === "open" || there.getAttribute(name) === node.getAttribute(name)) continue;
        if (node.hasAttribute(name)) setAttribute(there, name, node.getAttribute(name));
        else there.removeAttribute(name);
      }
      patch(there, node);
    }
  });
}

export function format(value) {
  if (value === null || value === undefined) return "–";
  if (typeof value !== "number") return value;
  const precision = Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en", precision);
}

export const percent = (share) => (share === null || share === undefined ? "–" : `${format(100 * share)}%`);
export const ratio = (top, bottom) => (bottom ? top / bottom : null);
// By the golden angle, no two places share a hue and neighbours are far apart.
export const hue = (place) => (250 + 137.508 * place) % 360;
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
export const counted = (count, noun) => `${format(count)} ${noun}${count === 1 ? "" : "s"}`;
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
export const code = (text) => element("code", "", text);

export const gist = (text) => (text.length > GIST ? `${text.slice(0, GIST)}…` : text);

// A text of more than `longest` characters shows only its start, until it is opened.
export function folded(text, className, longest = GIST * 2) {
  if (text.length <= longest) return element("pre", className, text);
  const start = element("pre", "", gist(text.replace(/\s+/g, " ")));
  const summary = element("summary", "", start, element("span", "", counted(text.length, "character")));
  return element("details", "fold", summary, element("pre", className, text));
}

export function fillOptions(select, names, any) {
  const options = [...new Set(names)].filter(Boolean).map((name) => element("option", { value: name }, name));
  update(select, any && element("option", { value: "" }, any), options);
}

export const row = (cells, attributes = "") =>
  element("tr", attributes, cells.map((cell) => element("td", "", format(cell))));

// An error gets a row of its own, as wide as the table.
export const errorRow = (text, columns) =>
  text && element("tr", "error", element("td", { colspan: columns }, element("pre", "problem", text)));

// The headings stay while there are no rows, since one of them may have the focus.
export function fillTable(table, headings, rows, ifEmpty) {
  const cells = headings.map((heading) => (heading.nodeName === "TH" ? heading : element("th", "", heading)));
  const sorted = cells.findIndex((cell) => cell.hasAttribute("aria-sort"));
  for (const line of rows) if (line?.cells?.length > 1) line.cells[sorted]?.classList.add("sorted");
  const body = rows.length ? rows : element("tr", "", element("td", { class: "quiet none", colspan: cells.length }, ifEmpty));
  update(table, element("thead", "", element("tr", "", cells)), element("tbody", "", body));
}

export function showProblem(place, error) {
  place.hidden = !error;
  update(place, error?.message);
}
