// The charts over training steps.

import { byId, element, format } from "./page.js";

const COLOURS = ["#2f7ed8", "#e8833a", "#3aa876", "#c8508c", "#8a6fd1"];
const HEIGHT = 130;

const ratio = (top, bottom) => (bottom ? top / bottom : null);

// For each chart, its lines: a label, and how to get the value from a batch's statistics.
const CHARTS = {
  Reward: {
    delivered: (s) => s.reward_mean,
    "before filtering": (s) => ratio(s.raw_rewards_sum, s.raw_rewards_count),
  },
  "Step time, s": { step: (s) => s.step_time_s, "trainer waited": (s) => s.wait_time_s },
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

const plots = new Map();

function makePlot(title, labels) {
  const holder = element("div", "");
  byId("charts").append(element("section", "", element("h2", "", title), holder));
  const axis = { stroke: "#808a96", grid: { stroke: "#808a9630", width: 1 }, ticks: { show: false } };
  const range = (_, low, high) => [Math.min(0, low * 1.05), Math.max(0, high * 1.05) || 1];
  const options = {
    width: 300,
    height: HEIGHT,
    scales: { x: { time: false }, y: { range } },
    axes: [{ ...axis, size: 24, incrs: [1, 2, 5, 10, 20, 50, 100, 200] }, { ...axis, size: 56 }],
    cursor: { sync: { key: "steps" } },
    series: [
      { label: "step" },
      ...labels.map((label, index) => ({
        label,
        stroke: COLOURS[index],
        width: 2,
        // With no pointer over the chart, the legend shows the newest value.
        value: (plot, value, series, at) => format(at === null ? plot.data[series]?.at(-1) : value),
      })),
    ],
  };
  options.series[0].value = (plot, value) => format(value ?? plot.data[0]?.at(-1));
  const plot = new uPlot(options, [], holder);
  new ResizeObserver(() => plot.setSize({ width: holder.clientWidth, height: HEIGHT })).observe(holder);
  return plot;
}

export function drawCharts(batches) {
  byId("no-batches").hidden = batches.length > 0;
  byId("charts").hidden = batches.length === 0;
  if (!batches.length) return;
  for (const [title, lines] of Object.entries(CHARTS)) {
    if (!plots.has(title)) plots.set(title, makePlot(title, Object.keys(lines)));
    const values = Object.values(lines).map((read) => batches.map((batch) => read(batch.stats)));
    plots.get(title).setData([batches.map((batch) => batch.train_step), ...values]);
  }
}
