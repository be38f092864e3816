// Line charts over steps.

import { element, format, hue, percent, update } from "./page.js";

const COLOURS = ["#2f7ed8", "#e8833a", "#3aa876", "#c8508c", "#8a6fd1", "#b59a12", "#22a5b5", "#8c96a3"];
const HEIGHT = 140;
const AXIS = { stroke: "#808a96", font: "11px system-ui", grid: { stroke: "#808a9624", width: 1 }, ticks: { show: false } };
const WHOLE_STEPS = [1, 10, 100, 1000, 10_000, 100_000].flatMap((power) => [power, 2 * power, 5 * power]);
const FEW_POINTS = 25;

export const MOST_LINES = COLOURS.length;

const isNumber = (value) => value !== null && value !== undefined;

function drawMark(plot) {
  if (!isNumber(plot.chart.marked)) return;
  plot.ctx.fillStyle = "#808a96";
  plot.ctx.fillRect(plot.valToPos(plot.chart.marked, "x", true) - 1, plot.bbox.top, 2, plot.bbox.height);
}

function makePlot(parent, chart) {
  const { title, stepName, lines, isShare } = chart;
  const [holder, note] = [element("div", ""), element("p", "problem note")];
  parent.append(element("section", { class: "chart", "aria-label": title }, element("h2", "", title), holder, note));
  const show = isShare ? percent : format;
  const range = (_, low, high) => [Math.min(0, low * 1.05), Math.max(0, high * 1.05) || (low < 0 ? 0 : 1)];
  // With no pointer over the chart, the legend shows the marked step, or else each line's newest value.
  const resting = (plot, series) => {
    const [steps, values] = [plot.data[0] ?? [], plot.data[series] ?? []];
    return isNumber(plot.chart?.marked) ? values[steps.indexOf(plot.chart.marked)] : values.findLast(isNumber);
  };
  const value = (write) => (plot, under, series, at) => write(at === null ? resting(plot, series) : under);
  const line = ([label], place) => {
    const stroke = COLOURS[place] ?? `oklch(65% 0.14 ${hue(place)})`;
    const hasFew = (plot, series) => plot.data[series].filter(isNumber).length <= FEW_POINTS;
    // A task may be missing from a batch, and its line goes on.
    return { label, stroke, width: 1.75, spanGaps: true, points: { show: hasFew, size: 5, fill: stroke }, value: value(show) };
  };
  const options = {
    width: holder.clientWidth,
    height: HEIGHT,
    padding: [8, 10, 0, 0],
    scales: { x: { time: false, range: (_, low, high) => (low === high ? [low - 1, high + 1] : [low, high]) }, y: { range } },
    axes: [
      { ...AXIS, size: 24, incrs: WHOLE_STEPS },
      { ...AXIS, size: 50, space: 24, values: (_, ticks) => ticks.map(show) },
    ],
    cursor: { sync: { key: stepName }, drag: { x: false } },
    series: [{ label: stepName, value: value(format) }, ...lines.map(line)],
  };
  const plot = Object.assign(new uPlot(options, [], holder), { chart, note });
  const resizing = new ResizeObserver(() => plot.setSize({ width: holder.clientWidth, height: HEIGHT }));
  resizing.observe(holder);
  Object.assign(plot.hooks, { draw: [drawMark], destroy: [() => resizing.disconnect()] });
  plot.over.addEventListener("click", (event) => {
    const x = event.clientX - plot.over.getBoundingClientRect().left;
    plot.chart.onStep(plot.data[0][plot.posToIdx(x)]);
  });
  return plot;
}

// Gives a function that draws charts in `parent`. A chart has a `title`, a `stepName`, its `steps`, its
// `lines` as pairs of a label and values, and `onStep`, which is called for a click. It may have
// `isShare`, a `marked` step, and a `note` that warns.
export function chartsIn(parent) {
  let [plots, drawn] = [[], ""];
  return (charts) => {
    const shape = JSON.stringify(charts.map((chart) => [chart.title, chart.lines.map(([label]) => label)]));
    if (shape !== drawn) {
      plots.forEach((plot) => plot.destroy());
      parent.replaceChildren();
      [plots, drawn] = [charts.map((chart) => makePlot(parent, chart)), shape];
    }
    charts.forEach((chart, place) => {
      plots[place].chart = chart;
      plots[place].setData([chart.steps, ...chart.lines.map(([, values]) => values)]);
      update(plots[place].note, chart.note);
    });
  };
}
