// A task's prompts, from the hardest or the easiest, each with its history.

import { bindForm, current, linkTo, linkWith, pager, sortHeading } from "./address.js";
import { get, loader } from "./api.js";
import { byId, element, fillTable, format, row, showProblem, update } from "./page.js";

const PAGE = 20;
const HARDEST = "pass_rate";
const EASIEST = "-pass_rate";
const FIGURES = ["reward_mean", "response_tokens_mean", "rollouts", "failed_groups", "last_step"];
const BARS = 8; // style.css has a height for each eighth.

const fillForm = bindForm(byId("prompt-filters"));
let taskNames = [];

function queryOf(view) {
  const task_name = view.task_name ?? taskNames[0];
  return { task_name, order: view.order ?? HARDEST, offset: Number(view.offset ?? 0), limit: PAGE };
}

function history(rates) {
  const text = `Pass rates of its last groups, oldest first: ${rates.map(format).join(", ")}`;
  const bar = (rate) => element("i", `eighths-${Math.ceil(rate * BARS)}`);
  return rates.length ? element("span", { class: "history", role: "img", "aria-label": text, title: text }, rates.map(bar)) : null;
}

function show({ total, prompts }) {
  const { task_name, order, offset } = queryOf(current());
  const rows = prompts.map((prompt) =>
    row([
      linkTo({ view: "groups", task_name, row: prompt.row }, String(prompt.row)),
      element("div", { class: "prompt", title: prompt.text }, prompt.retired && element("em", "quiet", "retired "), prompt.text),
      prompt.pass_rate,
      history(prompt.recent_pass_rates),
      ...FIGURES.map((name) => prompt[name]),
    ]),
  );
  const sorting = (name) => sortHeading(name, order);
  const headings = [sorting("row"), "prompt", sorting("pass_rate"), "last groups", ...FIGURES.map(sorting)];
  const choice = (wanted, text) => linkWith({ order: wanted, offset: null }, text, { "aria-current": order === wanted && "true" });
  update(byId("prompt-orders"), choice(HARDEST, "Hardest"), choice(EASIEST, "Easiest"));
  fillTable(byId("prompts"), headings, rows, total ? "This page is past the last row." : "No task has a dataset.");
  update(byId("prompt-pages"), pager(offset, prompts.length, total, PAGE));
  showProblem(byId("prompts-problem"), null);
}

const list = loader(
  async () => (taskNames.length ? get("prompts", queryOf(current())) : { total: 0, prompts: [] }),
  show,
  (error) => showProblem(byId("prompts-problem"), error),
);

export const refresh = list.soon;

export function enter(status) {
  taskNames = Object.keys(status.tasks).filter((name) => status.tasks[name].rows);
  update(byId("prompt-filters").elements.task_name, taskNames.map((name) => element("option", { value: name }, name)));
  fillForm(queryOf(current()));
  list.now();
}
