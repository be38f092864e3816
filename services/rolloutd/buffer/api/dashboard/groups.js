// A list of groups, from the history or from the live buffer: filters, and a page of matches.

import { bindForm, current, goTo, linkTo, linkWith, pager, sortHeading } from "./address.js";
import { get, loader } from "./api.js";
import { chartsIn } from "./charts.js";
import { rewardChart } from "./figures.js";
import * as pane from "./group.js";
import { byId, element, errorRow, fillOptions, fillTable, gist, row, showProblem, update } from "./page.js";
import { OUTCOMES, chosenBranch, finishedGroups, moment, readSteps, run, tasksIn } from "./run.js";

const PAGE = 20;
const NUMBERS = ["step", "train_step", "row"];

const [table, form] = [byId("groups"), byId("group-filters")];
fillOptions(form.elements.outcome, OUTCOMES, "any");
const fillForm = bindForm(form);
const draw = chartsIn(byId("step-chart"));
let [isPointedAt, page, asked, steps] = [false, null, null, []];

const isPast = () => current().view === "steps";

// A column has the name of its field in queries.
const columns = () => ["group_id", "task_name", ...(isPast() ? ["outcome", "step"] : ["status", "train_step"]), "row", "reward_mean", "response_tokens", "staleness", "attempts"];

function queryOf(view) {
  const numbers = NUMBERS.filter((name) => view[name]).map((name) => [name, Number(view[name])]);
  // An evaluation has its model step for a step, but is no part of that batch.
  const outcome = view.outcome ?? (isPast() && view.step ? { $ne: "evaluated" } : undefined);
  const controls = { task_name: view.task_name, status: view.status, outcome, ...Object.fromEntries(numbers) };
  // The user's own query stays text, so that the buffer says what is wrong with it.
  const where = `{"$and": [${JSON.stringify(controls)}, ${view.where ?? "{}"}]}`;
  const branch = isPast() ? chosenBranch() : undefined;
  return { where, order: view.order ?? "-group_id", offset: Number(view.offset ?? 0), limit: PAGE, branch };
}

function showRows(rows, ifEmpty) {
  const { order } = queryOf(current());
  fillTable(table, columns().map((name) => sortHeading(name, order)), rows, ifEmpty);
}

function showPage() {
  const [view, { total, groups }] = [current(), page];
  const rows = groups.flatMap((group) => {
    const isChosen = String(group.group_id) === view.group && [undefined, String(group.entry)].includes(view.entry);
    const opens = { "aria-current": isChosen && "true", "data-opens": group.group_id };
    const cells = {
      ...group,
      group_id: linkWith({ group: group.group_id, entry: group.entry }, String(group.group_id), opens),
      status: element("span", `state-${group.status}`, group.status),
      outcome: element("span", `state-${group.outcome}`, group.outcome),
    };
    const attributes = { class: isChosen && "chosen", "data-group": group.group_id, "data-entry": group.entry };
    return [row(columns().map((name) => cells[name]), attributes), errorRow(group.error && gist(group.error), columns().length)];
  });
  const gone = ` The buffer holds only its newest batches (retain_batches), so batch ${view.train_step} may have gone.`;
  showRows(rows, `No group matches.${view.train_step ? gone : ""}`);
  update(byId("group-pages"), pager(queryOf(view).offset, groups.length, total, PAGE));
}

const list = loader(
  () => get(isPast() ? "history/groups" : "groups", queryOf(current())),
  (found) => {
    page = found;
    showProblem(byId("groups-problem"), null);
    showPage();
  },
  (error) => {
    showProblem(byId("groups-problem"), error);
    if (!page) [table, byId("group-pages")].forEach((part) => update(part));
  },
);

function showSteps() {
  const view = current();
  fillOptions(form.elements.task_name, [...Object.keys(run.status?.tasks ?? {}), ...tasksIn(steps), view.task_name], "any");
  form.elements.task_name.value = view.task_name ?? "";
  if (!isPast()) return;
  const step = view.step ? Number(view.step) : null;
  const choose = (to) => ({ step: to, offset: null, ...pane.CLOSED });
  const isAnswers = view.outcome === "evaluated";
  draw(steps.length && !isAnswers ? [{ ...rewardChart(steps), marked: step, onStep: (to) => goTo({ ...current(), ...choose(to) }) }] : []);
  const turn = (text, to) => linkWith(choose(to ?? step), text, { "aria-disabled": to === undefined && "true" });
  const numbers = steps.map((one) => one.train_step);
  const turns = step !== null && !isAnswers && [turn("‹ Earlier", numbers.findLast((n) => n < step)), turn("Later ›", numbers.find((n) => n > step))];
  const title = step === null ? "Every step" : `${isAnswers ? "Evaluated at model step" : "Step"} ${step}`;
  const search = linkTo({ view: "search", branch: chosenBranch(), task_name: view.task_name, outcome: view.outcome, step }, "Search the text");
  update(byId("step-head"), element("h2", "", title), element("nav", "", turns, search));
}

const chart = loader(
  readSteps,
  (read) => {
    steps = read;
    showSteps();
  },
  (error) => showProblem(byId("groups-problem"), error),
);

// Rows must not move under someone who is about to choose one.
function whyHeld() {
  if (isPointedAt) return "while you point at it";
  if (table.tBodies[0]?.matches(":has(:focus-visible)")) return "while the keyboard is in it";
  return current().offset ? "past its first page" : "";
}

function showFollowing() {
  const why = whyHeld();
  byId("following").hidden = isPast();
  byId("following").className = why ? "held" : "quiet";
  update(byId("following"), why ? `The list has stopped following ${why}.` : "The list follows the run.");
}

export function refresh() {
  showFollowing();
  pane.refresh();
  if (!isPast()) return whyHeld() || list.soon();
  chart.ifChanged(moment());
  // The history trails the run, so a step that has just been taken may not be there yet.
  if (run.status && page?.total === 0) list.soon();
  else if (!whyHeld()) list.ifChanged(moment());
}

export function enter() {
  const view = current();
  if (view.train_step && run.history) {
    const { train_step: step, view: _, status: __, ...filters } = view;
    return goTo(finishedGroups({ step, outcome: "delivered", ...filters }), { replace: true });
  }
  const shown = { step: isPast(), outcome: isPast(), status: !isPast(), train_step: !run.history };
  for (const [name, isShown] of Object.entries(shown)) form.elements[name].closest("label").hidden = !isShown;
  byId("step-head").hidden = byId("step-chart").hidden = !isPast();
  fillForm(view);
  showSteps();
  if (isPast()) chart.ifChanged(moment());
  showFollowing();
  const query = JSON.stringify([view.view, queryOf(view)]);
  if (query === asked && page) showPage();
  else {
    page = null;
    showRows([], "Loading…");
    update(byId("group-pages").querySelector(".found") ?? element("p", ""));
    list.now(moment());
  }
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
  const line = event.target.closest("tr");
  const { group, entry } = (line?.matches(".error") ? line.previousSibling : line)?.dataset ?? {};
  if (!group || event.ctrlKey || event.metaKey || !getSelection().isCollapsed) return;
  if (group === current().group && entry === current().entry) pane.reveal();
  else goTo({ ...current(), group, entry });
});
