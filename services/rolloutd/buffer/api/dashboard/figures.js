// Which charts there are, and how each line follows from a step's statistics or an evaluation's metrics.

import { goTo } from "./address.js";
import { MOST_LINES } from "./charts.js";
import { format, ratio, sum } from "./page.js";
import { finishedGroups, tasksIn } from "./run.js";

const rawReward = (s) => ratio(s.raw_rewards_sum, s.raw_rewards_count);

// Each of these has a line for each task.
const OF_ROLLOUTS = {
  "Response length, tokens": (s) => s.response_tokens_mean,
  "Share of answers cut off": (s) => s.truncated_share,
  "Share of groups with equal rewards": (s) => s.uniform_group_share,
  "Share of rollouts filtered": (s) => ratio(s.filtered_samples, s.produced_samples),
  "Share of rollouts failed": (s) => ratio(s.failed_samples, s.produced_samples + s.failed_samples),
};
const OF_THE_RUN = {
  "Step time, s": { "in all": (s) => s.step_time_s, "trainer waited": (s) => s.wait_time_s },
  "Time to generate a group, s": { p50: (s) => s.group_gen_p50_s, p99: (s) => s.group_gen_p99_s },
  "Tokens per second of production": {
    produced: (s) => ratio(s.produced_tokens, s.produce_time_s),
    discarded: (s) => ratio(s.discarded_tokens, s.produce_time_s),
  },
  Staleness: { mean: (s) => s.staleness_mean, max: (s) => s.staleness_max },
  "Groups left after the batch": Object.fromEntries(
    ["running", "completed", "aborted", "expired"].map((name) => [name, (s) => s[`leftover_${name}`]]),
  ),
};

const overSteps = (steps, title, lines) => ({
  title,
  isShare: title.startsWith("Share"),
  stepName: "step",
  steps: steps.map((step) => step.train_step),
  lines: lines.map(([label, read]) => [label, steps.map((step) => read(step.stats) ?? null)]),
  onStep: (step) => goTo(finishedGroups({ step, order: "reward_mean" })),
});

const byTask = (steps, title, read) =>
  overSteps(steps, title, tasksIn(steps).map((name) => [name, (s) => s.task_results[name] && read(s.task_results[name])]));

export const rewardChart = (steps) => byTask(steps, "Reward", (s) => s.reward_mean);

export function rewardCharts(steps) {
  const parts = [...new Set(steps.flatMap((step) => Object.keys(step.stats.reward_parts_mean)))].sort();
  const roles = [...new Set(steps.flatMap((step) => Object.keys(step.stats.role_rewards_mean ?? {})))].sort();
  return [
    rewardChart(steps),
    ...roles.map((role) => byTask(steps, `Reward of ${role}`, (s) => s.role_rewards_mean?.[role])),
    ...(steps.some((step) => step.stats.filtered_samples) ? [byTask(steps, "Reward before filtering", rawReward)] : []),
    ...parts.map((part) => byTask(steps, `Reward part: ${part}`, (s) => s.reward_parts_mean[part])),
  ];
}

export const rolloutCharts = (steps) => Object.entries(OF_ROLLOUTS).map(([title, read]) => byTask(steps, title, read));
export const speedCharts = (steps) => Object.entries(OF_THE_RUN).map(([title, lines]) => overSteps(steps, title, Object.entries(lines)));

export const missingRows = (metrics) => sum(Object.values(metrics.missing_rows));
export const answersOf = (task_name, model_step) => finishedGroups({ outcome: "evaluated", task_name, step: model_step, order: "reward_mean" });

// The charts of one eval task, by name. Most have a line for all rows, and one for each of the largest sources.
export function evaluationCharts(own, onStep) {
  const { task_name: name, metrics: newest, by_source: sources, model_step: step } = own.at(-1);
  const largest = Object.keys(sources).sort((a, b) => sources[b].groups - sources[a].groups).slice(0, MOST_LINES - 1);
  const bySource = (read) => [
    ["all", (e) => read(e.metrics)],
    ...(largest.length > 1 ? largest.sort() : []).map((key) => [key || "no source", (e) => e.by_source[key] && read(e.by_source[key])]),
  ];
  const chart = (title, isShare, lines, note) => ({
    title: `${title} on ${name}`,
    isShare,
    note,
    stepName: "model step",
    steps: own.map((evaluation) => evaluation.model_step),
    lines: lines.map(([label, read]) => [label, own.map((evaluation) => read(evaluation) ?? null)]),
    onStep,
  });
  const missing = missingRows(newest);
  const note = missing > 0 && `${format(missing)} of ${format(newest.rows)} rows had no result at model step ${step}, and count as wrong.`;
  return {
    accuracy: chart("Accuracy", true, bySource((m) => m.accuracy), note),
    reward: chart("Reward", false, bySource((m) => m.reward_mean), note),
    pass: chart("pass@k", true, Object.keys(newest.pass_at_k).map((k) => [`k = ${k}`, (e) => e.metrics.pass_at_k[k]])),
    missing: chart("Rows with no result", true, bySource((m) => ratio(missingRows(m), m.rows))),
    length: chart("Response length", false, bySource((m) => m.response_tokens_mean)),
    cutOff: chart("Answers cut off", true, bySource((m) => m.truncated_fraction)),
  };
}
