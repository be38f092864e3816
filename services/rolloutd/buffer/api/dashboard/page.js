// Building the page. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

// `attributes` is a class name, or an object. An attribute or a child that is null or false is left out.
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  const named = typeof attributes === "string" ? { class: attributes || null } : attributes;
  const isGiven = (value) => value !== null && value !== undefined && value !== false;
  for (const [name, value] of Object.entries(named)) if (isGiven(value)) made.setAttribute(name, value);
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
        if (node.hasAttribute(name)) there.setAttribute(name, node.getAttribute(name));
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

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
export const counted = (count, noun) => `${format(count)} ${noun}${count === 1 ? "" : "s"}`;
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
export const code = (text) => element("code", "", text);

export const row = (cells, attributes = "") =>
  element("tr", attributes, cells.map((cell) => element("td", "", format(cell))));

// An error gets a row of its own, as wide as the table.
export const errorRow = (text, columns) =>
  text && element("tr", "error", element("td", { colspan: columns }, element("pre", "problem", text)));

export function fillTable(table, headings, rows, ifEmpty) {
  if (!rows.length) return update(table, element("caption", "quiet", ifEmpty));
  const cells = headings.map((heading) => (heading.nodeName === "TH" ? heading : element("th", "", heading)));
  update(table, element("thead", "", element("tr", "", cells)), element("tbody", "", rows));
}

export function showProblem(place, error) {
  place.hidden = !error;
  update(place, error?.message);
}
