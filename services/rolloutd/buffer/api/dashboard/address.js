// The view is in the address, after the #. So every view can be copied, and Back works.

import { element } from "./page.js";

export const current = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const addressOf = (view) =>
  `#${new URLSearchParams(Object.entries(view).filter(([, value]) => (value ?? "") !== ""))}`;

// A link to another view, and one to this view with some keys changed. A null takes its key away.
export const linkTo = (view, text, attributes = {}) => element("a", { href: addressOf(view), ...attributes }, text);
export const linkWith = (changes, text, attributes) => linkTo({ ...current(), ...changes }, text, attributes);

export function goTo(view, { replace = false } = {}) {
  location[replace ? "replace" : "assign"](addressOf(view));
}

// Keeps a form's fields and the address in step. A field's name is its key.
export function bindForm(form) {
  const apply = (event) => {
    event.preventDefault();
    const fields = [...new FormData(form)].map(([name, value]) => [name, name === "q" ? value : value.trim()]);
    goTo({ ...current(), ...Object.fromEntries(fields), offset: null });
  };
  form.addEventListener("submit", apply);
  form.addEventListener("change", apply);
  return (view) => {
    for (const field of form.elements) if (field.name) field.value = view[field.name] ?? "";
  };
}

// The heading of a column that sorts. `order` is a field, with a "-" before it for descending.
export function sortHeading(field, order, text = field) {
  const direction = { [field]: "ascending", [`-${field}`]: "descending" }[order];
  const link = linkWith({ order: order === field ? `-${field}` : field, offset: null }, text);
  return element("th", { "aria-sort": direction }, link);
}

export function pager(offset, shown, total, size) {
  // A link that leads nowhere stays a link, so that it keeps the focus.
  const turn = (text, to, can) => linkWith({ offset: (can ? to : offset) || null }, text, { "aria-disabled": !can && "true" });
  return [
    turn("Previous", Math.max(0, offset - size), offset > 0),
    turn("Next", offset + size, offset + size < total),
    element("span", "found quiet", shown ? `${offset + 1} to ${offset + shown} of ${total}` : ""),
  ];
}
