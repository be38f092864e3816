// Finds a phrase in all that the model wrote, and charts how often it occurs over the steps.

import { bindForm, current, goTo, linkWith, pager } from "./address.js";
import { get, loader } from "./api.js";
import { chartsIn } from "./charts.js";
import { rewardChart } from "./figures.js";
import * as pane from "./group.js";
import { byId, counted, element, fillOptions, format, showProblem, sum, update } from "./page.js";
import { OUTCOMES, chosenBranch, readSteps, tasksIn } from "./run.js";

const PAGE = 20;
const MARKED_CHARACTERS = 200;

const form = byId("search-form");
// An evaluation's answers would dilute the share at its step, so they are searched apart.
fillOptions(form.elements.outcome, OUTCOMES, "not evaluated");
const fillForm = bindForm(form);
const draw = chartsIn(byId("search-charts"));
let shown = {}; // The `steps`, the `whole` search over all of them, and the page that is listed, `own`.
const running = new Map(); // Searches by their key, so that none is made twice at once.

function queryOf(view, step) {
  const anyCase = `(?i)${view.q?.replace(/[\\.+*?()|[\]{}^$]/g, "\\$&")}`;
  const pattern = { regex: { regex: view.q }, exact: { text: view.q } }[view.match] ?? { regex: anyCase };
  const where = JSON.stringify({ task_name: view.task_name, outcome: view.outcome ?? { $ne: "evaluated" }, step });
  return { ...pattern, where, branch: chosenBranch(), limit: PAGE };
}

const keyOf = JSON.stringify;
const wholeQuery = (view) => ({ ...queryOf(view), offset: 0 });
const pageQuery = (view) => ({ ...queryOf(view, view.step ? Number(view.step) : undefined), offset: Number(view.offset ?? 0) });

async function search(query, known) {
  const key = keyOf(query);
  if (known?.key === key) return known;
  if (!running.has(key)) running.set(key, get("search", query).finally(() => running.delete(key)));
  return { key, ...(await running.get(key)) };
}

async function read() {
  const view = current();
  const [steps, whole] = await Promise.all([readSteps(), view.q && search(wholeQuery(view), shown.whole)]);
  return { steps, whole, own: whole && (await search(pageQuery(view), whole)) };
}

const toStep = (step, text = `step ${step}`) => linkWith({ step, offset: null }, text);

function summary({ total, by_step: found, searched_by_step: searched }) {
  const all = counted(sum(Object.values(searched)), "rollout");
  const steps = Object.keys(found).map(Number).sort((a, b) => a - b);
  if (!total) return `No match in ${all}.`;
  const most = steps.reduce((best, step) => (found[step] / searched[step] > found[best] / searched[best] ? step : best));
  const dates = steps.length > 1 ? ["First at ", toStep(steps[0]), ", most often at ", toStep(most), ", last at ", toStep(steps.at(-1))] : ["Only at ", toStep(most)];
  return [element("strong", "", format(total)), ` of ${all} match. `, dates, "."];
}

function hit(found) {
  const changes = { group: found.group_id, entry: found.entry, rollout: found.rollout_id, mark: [...found.match].slice(0, MARKED_CHARACTERS).join("") };
  const facts = [`step ${found.step}`, found.task_name, `row ${found.row}`, `reward ${format(found.reward)}`];
  const status = found.outcome !== "delivered" && element("span", `state-${found.outcome}`, ` · ${found.outcome}`);
  const excerpt = element("pre", "", found.before, element("mark", "", found.match), found.after);
  const attributes = { "aria-current": String(found.rollout_id) === current().rollout && "true", "data-opens": found.group_id };
  return element("li", "", linkWith(changes, [element("span", "quiet", facts.join(" · "), status), excerpt], attributes));
}

function show({ steps, whole, own }) {
  const view = current();
  shown = { steps, whole, own };
  fillOptions(form.elements.task_name, [...tasksIn(steps), view.task_name], "any");
  form.elements.task_name.value = view.task_name ?? "";
  byId("search-results").ariaBusy = null;
  if (!whole) return clear("Search every rollout of this branch, and see at which step a behaviour began.");
  const searched = Object.keys(whole.searched_by_step).map(Number).sort((a, b) => a - b);
  const shares = searched.map((step) => (whole.by_step[step] ?? 0) / whole.searched_by_step[step]);
  const both = { marked: view.step ? Number(view.step) : null, onStep: (step) => goTo({ ...current(), step, offset: null }) };
  const often = { title: "Share of rollouts that match", isShare: true, stepName: "step", steps: searched, lines: [["match", shares]] };
  draw(searched.length ? [{ ...often, ...both }, { ...rewardChart(steps), ...both }] : []);
  update(byId("search-summary"), summary(whole));
  update(byId("hits"), own.rollouts.map(hit));
  const pages = whole.total > 0 && pager(Number(view.offset ?? 0), own.rollouts.length, own.total, PAGE);
  update(byId("search-pages"), pages, view.step && toStep(null, `Only step ${view.step} is listed. List all`));
}

function clear(text) {
  draw([]);
  update(byId("search-summary"), element("span", "quiet", text));
  [byId("hits"), byId("search-pages")].forEach((part) => update(part));
}

const finding = loader(read, show, (error) => {
  clear("");
  byId("search-results").ariaBusy = null;
  showProblem(byId("search-problem"), error);
});

export const refresh = pane.refresh;

export function enter() {
  const view = current();
  fillForm(view);
  showProblem(byId("search-problem"), null);
  pane.enter();
  if (shown.own?.key === keyOf(pageQuery(view))) return show(shown);
  shown.own = null;
  if (view.q && shown.whole?.key !== keyOf(wholeQuery(view))) clear("Searching…");
  if (!view.q) form.elements.q.focus();
  byId("search-results").ariaBusy = "true";
  finding.now();
}

// A search is costly, so it does not follow the run. Asking again repeats it.
form.addEventListener("submit", () => {
  shown = {};
  enter();
});
