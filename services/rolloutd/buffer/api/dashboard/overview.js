// The run at a glance: charts over its steps, its tasks and its workers.

import { goTo, linkTo } from "./address.js";
import { get, loader } from "./api.js";
import { showFirstCall } from "./banner.js";
import { chartsIn } from "./charts.js";
import { answersOf, evaluationCharts, rewardCharts, rolloutCharts, speedCharts } from "./figures.js";
import { byId, element, errorRow, fillTable, format, percent, ratio, row, showProblem, sum } from "./page.js";
import { finishedGroups, isPresent, moment, readEvaluations, readSteps, run } from "./run.js";

const STATUSES = ["running", "completed", "aborted", "expired", "failed", "filtered"];

// Where the reward is graded, accuracy says little, and nothing at all if no rollout ever passes.
function headlines(own) {
  const onStep = (step) => goTo(run.history ? answersOf(own[0].task_name, step) : { view: "evaluations" });
  const { accuracy, reward } = evaluationCharts(own, onStep);
  if (own.every(({ metrics }) => Math.abs(metrics.accuracy - metrics.reward_mean) < 1e-9)) return [accuracy];
  return own.some(({ metrics }) => metrics.accuracy) ? [accuracy, reward] : [reward];
}

const drawers = ["reward", "rollout", "speed"].map((name) => chartsIn(byId(`${name}-charts`)));

const charts = loader(
  async () => {
    const [steps, evaluations] = await Promise.all([readSteps(), readEvaluations()]);
    return { steps, evaluations, config: !steps.length && run.status && isPresent() && (await get("config")) };
  },
  ({ steps, evaluations, config }) => {
    showProblem(byId("charts-problem"), !steps.length && !config && new Error("This branch has no steps."));
    byId("first-call").hidden = !config;
    if (config) showFirstCall(run.status, config);
    const [rewards, ...others] = [rewardCharts, rolloutCharts, speedCharts].map((make) => (steps.length ? make(steps) : []));
    const evaluated = [...Map.groupBy(evaluations, (evaluation) => evaluation.task_name).values()].flatMap(headlines);
    [[...rewards, ...evaluated], ...others].forEach((own, place) => drawers[place](own));
  },
  (error) => showProblem(byId("charts-problem"), error),
);

function showTasks(tasks) {
  const headings = ["task", "rows", "epoch", "prompts drawn", "groups delivered", "skipped", "undelivered", ...STATUSES];
  const rows = Object.entries(tasks).flatMap(([name, task]) => {
    const groups = (status, count) => (count ? linkTo({ view: "groups", task_name: name, status }, format(count)) : 0);
    const causes = Object.entries(task.undelivered_prompts).map(([cause, count]) => `${cause}: ${format(count)}`);
    const cells = [
      linkTo({ view: "groups", task_name: name }, name),
      task.rows ? linkTo({ view: "prompts", task_name: name }, format(task.rows)) : null,
      task.dataset_ended ? "ended" : task.epoch,
      task.drawn_prompts,
      task.delivered_groups && linkTo(finishedGroups({ task_name: name, outcome: "delivered" }), format(task.delivered_groups)),
      task.skipped_prompts,
      element("span", { title: causes.join(", ") }, format(sum(Object.values(task.undelivered_prompts)))),
      ...STATUSES.map((status) => groups(status, task.counts[status])),
    ];
    return [row(cells), task.last_error && errorRow(`Last error: ${task.last_error}`, headings.length)];
  });
  fillTable(byId("tasks"), headings, rows, "");
}

// With `isOld`, the buffer has stopped answering, so nobody knows how its workers are.
export function showWorkers({ workers, lost_workers: lost }, isOld = false) {
  const state = (name) => (isOld ? `unknown, was ${name}` : element("span", `state-${name}`, name));
  const outOf = (part, whole) => (whole ? `${format(part)} of ${format(whole)}` : null);
  const load = (w) => [
    outOf(w.requests, w.slots),
    w.rollouts,
    w.held_rollouts,
    percent(ratio(w.context_tokens, w.kv_cache_tokens)),
    percent(w.cache_hit_rate),
  ];
  const headings = ["worker", "state", "slots", "rollouts", "held", "memory", "cache hits", "weights"];
  const rows = [
    ...workers.flatMap((w) => [row([w.name, state(w.state), ...load(w), w.weights_version]), errorRow(w.error, headings.length)]),
    ...lost.map((name) => row([name, state("lost"), ...headings.slice(2).map(() => null)])),
  ];
  fillTable(byId("workers"), headings, rows, "No inference service is connected.");
}

function showLive() {
  byId("live").hidden = !run.status;
  if (!run.status) return;
  showTasks(run.status.tasks);
  showWorkers(run.status);
}

export function refresh() {
  showLive();
  charts.ifChanged(moment());
}

export function enter() {
  showLive();
  charts.now(moment());
}
