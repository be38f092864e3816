// A task's prompts, from the hardest or the easiest, each with its history.

import { bindForm, current, linkTo, linkWith, pager, sortHeading } from "./address.js";
import { get, loader, post } from "./api.js";
import { conversation, notes } from "./conversation.js";
import { byId, element, fillOptions, fillTable, format, percent, row, showProblem, update } from "./page.js";
import { finishedGroups, run } from "./run.js";

const PAGE = 20;
const HARDEST = "pass_rate";
const EASIEST = "-pass_rate";
const FIGURES = ["reward_mean", "response_tokens_mean", "rollouts", "failed_groups", "last_step"];

const table = byId("prompts");
const fillForm = bindForm(byId("prompt-filters"));
let [taskNames, page, asked] = [[], null, null];

function queryOf(view) {
  const task_name = view.task_name ?? taskNames[0];
  return { task_name, order: view.order ?? HARDEST, offset: Number(view.offset ?? 0), limit: PAGE };
}

function history(rates) {
  const text = `Pass rates of its last groups, oldest first: ${rates.map(format).join(", ")}`;
  const bar = (rate) => element("i", { style: `--share: ${100 * rate}%` });
  return rates.length ? element("span", { class: "history", role: "img", "aria-label": text, title: text }, rates.map(bar)) : null;
}

function headings() {
  const sorting = (name) => sortHeading(name, queryOf(current()).order);
  return [sorting("row"), "prompt", "label", sorting("pass_rate"), "last groups", ...FIGURES.map(sorting), ""];
}

function inFull({ messages, label, data_source, metadata }) {
  const parts = [conversation(messages, {}), notes("The row", { label, data_source, ...metadata })];
  return element("tr", "whole", element("td", { colspan: headings().length }, element("div", "", parts)));
}

function show() {
  const [view, { total, prompts, whole }] = [current(), page];
  const { task_name, order, offset } = queryOf(view);
  const rows = prompts.flatMap((prompt) => {
    const isOpen = String(prompt.row) === view.open;
    const action = prompt.retired ? "Restore" : "Retire";
    const cells = [
      linkTo(finishedGroups({ task_name, row: prompt.row }), String(prompt.row)),
      linkWith({ open: isOpen ? null : prompt.row }, prompt.text || "(empty)", { class: "prompt", "aria-expanded": String(isOpen) }),
      element("div", "label", prompt.label),
      percent(prompt.pass_rate),
      history(prompt.recent_pass_rates),
      ...FIGURES.map((name) => prompt[name]),
      element("button", { "data-row": prompt.row, value: action, "aria-label": `${action} row ${prompt.row}` }, action),
    ];
    return [row(cells, prompt.retired ? "retired" : ""), isOpen && whole && inFull(whole)];
  });
  const choice = (wanted, text) => linkWith({ order: wanted, offset: null }, text, { "aria-current": order === wanted && "true" });
  update(byId("prompt-orders"), choice(HARDEST, "Hardest"), choice(EASIEST, "Easiest"));
  fillTable(table, headings(), rows, total ? "This page is past the last row." : "No task has a dataset.");
  update(byId("prompt-pages"), pager(offset, prompts.length, total, PAGE));
}

async function read() {
  if (!taskNames.length) return { total: 0, prompts: [] };
  const [query, { open }] = [queryOf(current()), current()];
  const [found, whole] = await Promise.all([
    get("prompts", query),
    open && get(`prompts/${encodeURIComponent(open)}`, { task_name: query.task_name }).catch(asUnread),
  ]);
  return { ...found, whole };
}

const asUnread = (error) => ({ messages: [], metadata: { error: error.message } });

const list = loader(
  read,
  (found) => {
    page = found;
    showProblem(byId("prompts-problem"), null);
    show();
  },
  (error) => showProblem(byId("prompts-problem"), error),
);

// Rows must not move under a pointer that is about to retire one, nor under a reader.
export const refresh = () => (page && (current().open || table.matches(":has(tbody:hover, tbody :focus-visible)"))) || list.soon();

export function enter() {
  taskNames = Object.keys(run.status.tasks).filter((name) => run.status.tasks[name].rows);
  fillOptions(byId("prompt-filters").elements.task_name, taskNames);
  const query = queryOf(current());
  fillForm(query);
  if (asked !== JSON.stringify(query)) fillTable(table, headings(), [], "Loading…");
  [page, asked] = [null, JSON.stringify(query)];
  showProblem(byId("retire-problem"), null);
  list.now();
}

table.addEventListener("click", async ({ target }) => {
  if (!target.matches("button")) return;
  const body = { task_name: queryOf(current()).task_name, rows: [Number(target.dataset.row)], retired: target.value === "Retire" };
  showProblem(byId("retire-problem"), await post("prompts/retire", body).then(() => null, (error) => error));
  list.now();
});
