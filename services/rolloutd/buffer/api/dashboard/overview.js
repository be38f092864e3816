// The run at a glance: charts over its steps, its tasks and its workers.

import { goTo, linkTo } from "./address.js";
import { get, loader } from "./api.js";
import { showFirstCall } from "./banner.js";
import { MOST_LINES, chartsIn } from "./charts.js";
import { byId, element, errorRow, fillTable, format, row, showProblem, sum } from "./page.js";

const CHARTED_STEPS = 500;
const STATUSES = ["running", "completed", "aborted", "expired", "failed", "filtered"];

const ratio = (top, bottom) => (bottom ? top / bottom : null);
const rawReward = (s) => ratio(s.raw_rewards_sum, s.raw_rewards_count);

// For each chart, its lines: a label, and how to get the value from a batch's statistics.
const OF_ONE_TASK = {
  Reward: { delivered: (s) => s.reward_mean, "before filtering": rawReward },
  "Response length, tokens": { mean: (s) => s.response_tokens_mean },
  "Time to generate a group, s": { p50: (s) => s.group_gen_p50_s, p99: (s) => s.group_gen_p99_s },
  "Share of rollouts rejected": {
    filtered: (s) => ratio(s.filtered_samples, s.produced_samples),
    failed: (s) => ratio(s.failed_samples, s.produced_samples + s.failed_samples),
  },
};
// With several tasks, these take their place, with a line for each task.
const BY_TASK = {
  Reward: (s) => s.reward_mean,
  "Reward before filtering": rawReward,
  "Response length, tokens": (s) => s.response_tokens_mean,
  "Median time to generate a group, s": (s) => s.group_gen_p50_s,
  "Share of rollouts filtered": (s) => ratio(s.filtered_samples, s.produced_samples),
};
const OF_THE_RUN = {
  "Step time, s": { step: (s) => s.step_time_s, "trainer waited": (s) => s.wait_time_s },
  "Tokens per second of production": {
    produced: (s) => ratio(s.produced_tokens, s.produce_time_s),
    discarded: (s) => ratio(s.discarded_tokens, s.produce_time_s),
  },
  Staleness: { mean: (s) => s.staleness_mean, max: (s) => s.staleness_max },
  "Groups left after the batch": Object.fromEntries(
    ["running", "completed", "aborted", "expired"].map((name) => [name, (s) => s[`leftover_${name}`]]),
  ),
};

function batchCharts(batches) {
  const tasks = [...new Set(batches.flatMap((batch) => Object.keys(batch.stats.task_results)))].sort();
  const forEachTask = (read) => tasks.map((name) => [name, (s) => s.task_results[name] && read(s.task_results[name])]);
  const asPairs = (charts) => Object.entries(charts).map(([title, lines]) => [title, Object.entries(lines)]);
  const ofTasks =
    tasks.length > 1 ? Object.entries(BY_TASK).map(([title, read]) => [title, forEachTask(read)]) : asPairs(OF_ONE_TASK);
  return [...ofTasks, ...asPairs(OF_THE_RUN)].map(([title, lines]) => ({
    title,
    stepName: "train step",
    steps: batches.map((batch) => batch.train_step),
    lines: lines.map(([label, read]) => [label, batches.map((batch) => read(batch.stats) ?? null)]),
    onStep: (step) => goTo({ view: "groups", train_step: step, order: "reward_mean" }),
  }));
}

// A chart for each eval task. It has a line for all rows, and one for each of the largest sources.
function evaluationCharts(evaluations) {
  return [...Map.groupBy(evaluations, (evaluation) => evaluation.task_name)].map(([name, own]) => {
    const sources = Object.entries(own.at(-1).by_source).sort(([, a], [, b]) => b.groups - a.groups);
    const shown = sources.length > 1 ? sources.slice(0, MOST_LINES - 1).map(([source]) => source) : [];
    const ofSource = (source) => [source || "no source", own.map((e) => e.by_source[source]?.accuracy ?? null)];
    return {
      title: `Accuracy on ${name}`,
      stepName: "model step",
      steps: own.map((evaluation) => evaluation.model_step),
      lines: [["all", own.map((evaluation) => evaluation.metrics.accuracy)], ...shown.sort().map(ofSource)],
    };
  });
}

const draw = chartsIn(byId("charts"));
let status, charted;

const charts = loader(
  async () => {
    const [{ batches }, { evaluations }] = await Promise.all([get("batches", { limit: CHARTED_STEPS }), get("evaluations")]);
    return { batches, evaluations, config: batches.length ? null : await get("config") };
  },
  ({ batches, evaluations, config }) => {
    showProblem(byId("charts-problem"), null);
    byId("first-call").hidden = !config;
    if (config) showFirstCall(status, config);
    draw([...evaluationCharts(evaluations), ...(batches.length ? batchCharts(batches) : [])]);
  },
  (error) => {
    charted = null;
    showProblem(byId("charts-problem"), error);
  },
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
      groups("archived", task.delivered_groups),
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
  const percent = (share) => (share === null ? null : `${Math.round(100 * share)}%`);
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

export function refresh(newest) {
  status = newest;
  showTasks(status.tasks);
  showWorkers(status);
  // A rewind changes the version.
  const moment = `${status.train_step} ${status.weights_version} ${status.evaluated_at}`;
  if (moment !== charted && (charted === undefined ? charts.now() : charts.soon())) charted = moment;
}

export const enter = refresh;
