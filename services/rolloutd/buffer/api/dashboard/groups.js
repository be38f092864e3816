// The list of groups: filters, a page of matches, and whether it follows the run.

import { bindForm, current, goTo, linkWith, pager, sortHeading } from "./address.js";
import { get, loader } from "./api.js";
import * as pane from "./group.js";
import { byId, element, fillTable, row, showProblem, update } from "./page.js";

const PAGE = 20;
// A column has the name of its field in queries.
const COLUMNS = ["group_id", "task_name", "status", "train_step", "row", "reward_mean", "response_tokens", "staleness", "attempts"];

const table = byId("groups");
const fillForm = bindForm(byId("group-filters"));
let [isPointedAt, page, asked] = [false, null, null];

function queryOf(view) {
  const number = (name) => (view[name] ? Number(view[name]) : undefined);
  const { task_name, status } = view;
  const controls = { task_name, status, train_step: number("train_step"), row: number("row") };
  // The user's own query stays text, so that the buffer says what is wrong with it.
  const where = `{"$and": [${JSON.stringify(controls)}, ${view.where ?? "{}"}]}`;
  return { where, order: view.order ?? "-group_id", offset: number("offset") ?? 0, limit: PAGE };
}

function showPage() {
  const [view, { total, groups }] = [current(), page];
  const { order, offset } = queryOf(view);
  const rows = groups.map((group) => {
    const isChosen = String(group.group_id) === view.group;
    const cells = {
      ...group,
      group_id: linkWith({ group: group.group_id }, String(group.group_id), { "aria-current": isChosen && "true" }),
      status: element("span", { class: `state-${group.status}`, title: group.error }, group.status),
    };
    return row(COLUMNS.map((name) => cells[name]), { class: isChosen && "chosen", "data-group": group.group_id });
  });
  const ifEmpty = view.train_step
    ? `No group matches. The buffer holds only its newest batches (retain_batches), so batch ${view.train_step} may have gone.`
    : "No group matches.";
  fillTable(table, COLUMNS.map((name) => sortHeading(name, order)), rows, ifEmpty);
  update(byId("group-pages"), pager(offset, groups.length, total, PAGE));
}

const list = loader(
  () => get("groups", queryOf(current())),
  (found) => {
    page = found;
    showProblem(byId("search-problem"), null);
    showPage();
  },
  (error) => {
    showProblem(byId("search-problem"), error);
    if (error.status !== 400) return;
    page = null;
    [table, byId("group-pages")].forEach((part) => update(part));
  },
);

// Rows must not move under someone who is about to choose one.
function whyHeld() {
  if (isPointedAt) return "while you point at it";
  if (table.tBodies[0]?.matches(":has(:focus-visible)")) return "while the keyboard is in it";
  return current().offset ? "past its first page" : "";
}

function showFollowing() {
  const why = whyHeld();
  byId("following").className = why ? "held" : "quiet";
  update(byId("following"), why ? `The list has stopped following ${why}.` : "The list follows the run.");
}

export function refresh() {
  showFollowing();
  if (!whyHeld()) list.soon();
  pane.refresh();
}

export function enter(status) {
  const view = current();
  const names = new Set([...Object.keys(status.tasks), view.task_name ?? ""]).difference(new Set([""]));
  const options = [...names].map((name) => element("option", { value: name }, name));
  update(byId("group-filters").elements.task_name, element("option", { value: "" }, "any"), options);
  fillForm(view);
  byId("view-groups").classList.toggle("filled", Boolean(view.group && view.full));
  showFollowing();
  const query = JSON.stringify(queryOf(view));
  if (query === asked && page) showPage();
  else list.now();
  asked = query;
  pane.enter();
}

for (const name of ["pointerenter", "pointerleave"]) {
  table.addEventListener(name, (event) => {
    isPointedAt = name === "pointerenter" && event.pointerType === "mouse";
    showFollowing();
  });
}

table.addEventListener("click", (event) => {
  const group = event.target.closest("tr")?.dataset.group;
  if (!group || event.ctrlKey || event.metaKey || !getSelection().isCollapsed) return;
  if (group === current().group) pane.reveal();
  else goTo({ ...current(), group });
});
