// Line charts over steps.

import { element, format } from "./page.js";

const COLOURS = ["#2f7ed8", "#e8833a", "#3aa876", "#c8508c", "#8a6fd1", "#b59a12", "#22a5b5", "#8c96a3"];
const HEIGHT = 130;
const AXIS = { stroke: "#808a96", grid: { stroke: "#808a9630", width: 1 }, ticks: { show: false } };
const WHOLE_STEPS = [1, 10, 100, 1000, 10_000, 100_000].flatMap((power) => [power, 2 * power, 5 * power]);

export const MOST_LINES = COLOURS.length;

function makePlot(parent, { title, stepName, lines, onStep }) {
  const holder = element("div", "");
  parent.append(element("section", { class: "chart", "aria-label": title }, element("h2", "", title), holder));
  const range = (_, low, high) => [Math.min(0, low * 1.05), Math.max(0, high * 1.05) || 1];
  // With no pointer over the chart, the legend shows the newest value.
  const value = (plot, under, series, at) => format(at === null ? plot.data[series]?.at(-1) : under);
  const options = {
    width: holder.clientWidth,
    height: HEIGHT,
    scales: { x: { time: false, range: (_, low, high) => (low === high ? [low - 1, high + 1] : [low, high]) }, y: { range } },
    axes: [{ ...AXIS, size: 24, incrs: WHOLE_STEPS }, { ...AXIS, size: 56 }],
    cursor: { sync: { key: stepName }, drag: { x: false } },
    series: [
      { label: stepName, value },
      ...lines.map(([label], place) => ({ label, stroke: COLOURS[place % MOST_LINES], width: 2, value })),
    ],
  };
  const plot = new uPlot(options, [], holder);
  const resizing = new ResizeObserver(() => plot.setSize({ width: holder.clientWidth, height: HEIGHT }));
  resizing.observe(holder);
  plot.hooks.destroy = [() => resizing.disconnect()];
  if (onStep) {
    plot.over.classList.add("leads-on");
    plot.over.addEventListener("click", () => plot.cursor.idx !== null && onStep(plot.data[0][plot.cursor.idx]));
  }
  return plot;
}

// Gives a function that draws charts in `parent`. A chart has a `title`, a `stepName`, its `steps`, its
// `lines` as pairs of a label and values, and perhaps `onStep`, which is called for a click.
export function chartsIn(parent) {
  let [plots, drawn] = [[], ""];
  return (charts) => {
    const shape = JSON.stringify(charts.map((chart) => [chart.title, chart.lines.map(([label]) => label)]));
    if (shape !== drawn) {
      plots.forEach((plot) => plot.destroy());
      parent.replaceChildren();
      [plots, drawn] = [charts.map((chart) => makePlot(parent, chart)), shape];
    }
    charts.forEach((chart, place) => plots[place].setData([chart.steps, ...chart.lines.map(([, values]) => values)]));
  };
}
