// The run at a glance: charts over its steps, its tasks and its workers.

import { goTo, linkTo } from "./address.js";
import { get, loader } from "./api.js";
import { showFirstCall } from "./banner.js";
import { chartsIn } from "./charts.js";
import { byId, element, errorRow, fillTable, format, row, showProblem, sum } from "./page.js";

const CHARTED_STEPS = 500;
const STATUSES = ["running", "completed", "aborted", "expired", "failed", "filtered", "archived"];

const ratio = (top, bottom) => (bottom ? top / bottom : null);
const length = (s) => ratio(s.produced_tokens, s.produced_samples);
const rawReward = (s) => ratio(s.raw_rewards_sum, s.raw_rewards_count);

// For each chart, its lines: a label, and how to get the value from a batch's statistics.
const OF_ONE_TASK = {
  Reward: { delivered: (s) => s.reward_mean, "before filtering": rawReward },
  "Tokens generated for each rollout": { mean: length },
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
  "Tokens generated for each rollout": length,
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

const draw = chartsIn(byId("charts"));
let status, charted;

const charts = loader(
  async () => {
    const { batches } = await get("batches", { limit: CHARTED_STEPS });
    return { batches, config: batches.length ? null : await get("config") };
  },
  ({ batches, config }) => {
    showProblem(byId("charts-problem"), null);
    byId("first-call").hidden = !config;
    if (config) showFirstCall(status, config);
    draw(batches.length ? batchCharts(batches) : []);
  },
  (error) => {
    charted = null;
    showProblem(byId("charts-problem"), error);
  },
);

function showTasks(tasks) {
  const headings = ["task", "epoch", "rows read in it", "skipped", "undelivered", ...STATUSES];
  const rows = Object.entries(tasks).flatMap(([name, task]) => {
    const groups = (status, count) => (count ? linkTo({ view: "groups", task_name: name, status }, format(count)) : 0);
    const causes = Object.entries(task.undelivered_prompts).map(([cause, count]) => `${cause}: ${format(count)}`);
    const cells = [
      linkTo({ view: "groups", task_name: name }, name),
      task.dataset_ended ? "ended" : task.epoch,
      task.position,
      task.skipped_prompts,
      element("span", { title: causes.join(", ") }, format(sum(Object.values(task.undelivered_prompts)))),
      ...STATUSES.map((status) => groups(status, task.counts[status])),
    ];
    return [row(cells), task.last_error && errorRow(`Last error: ${task.last_error}`, headings.length)];
  });
  fillTable(byId("tasks"), headings, rows, "");
}

// With `isOld`, the buffer has stopped answering, so nobody knows how its workers are.
export function showWorkers({ workers, lost }, isOld = false) {
  const state = (name) => (isOld ? `unknown, was ${name}` : element("span", `state-${name}`, name));
  const rows = [
    ...workers.flatMap((w) => [row([w.name, state(w.state), w.weights_version]), errorRow(w.error, 3)]),
    ...lost.map((name) => row([name, state("lost"), null])),
  ];
  fillTable(byId("workers"), ["worker", "state", "weights"], rows, "No inference service is connected.");
}

export function refresh(newest) {
  status = newest;
  showTasks(status.tasks);
  showWorkers(status);
  // A rewind changes the version.
  const moment = `${status.train_step} ${status.weights_version}`;
  if (moment !== charted && (charted === undefined ? charts.now() : charts.soon())) charted = moment;
}

export const enter = refresh;
