// Every metric of every evaluation, and the way to its answers.

import { bindForm, current, goTo, linkTo } from "./address.js";
import { loader } from "./api.js";
import { chartsIn } from "./charts.js";
import { answersOf, evaluationCharts, missingRows } from "./figures.js";
import { byId, element, fillOptions, fillTable, format, percent, row, showProblem } from "./page.js";
import { moment, readEvaluations, run } from "./run.js";

const fillForm = bindForm(byId("evaluation-filters"));
const draw = chartsIn(byId("evaluation-charts"));

function show(evaluations) {
  const byTask = Map.groupBy(evaluations, (evaluation) => evaluation.task_name);
  const name = current().task_name ?? evaluations[0]?.task_name;
  const own = byTask.get(name) ?? [];
  byId("evaluation-filters").hidden = !evaluations.length;
  fillOptions(byId("evaluation-filters").elements.task_name, [...byTask.keys()]);
  fillForm({ task_name: name });
  showProblem(byId("evaluations-problem"), null);
  draw(own.length ? Object.values(evaluationCharts(own, (step) => run.history && goTo(answersOf(name, step)))) : []);

  const ks = Object.keys(own.at(-1)?.metrics.pass_at_k ?? {});
  const rows = own.toReversed().map(({ model_step: step, metrics }) => {
    const causes = Object.entries(metrics.missing_rows).filter(([, count]) => count);
    return row([
      run.history ? linkTo(answersOf(name, step), `${step}: answers`) : step,
      metrics.rows,
      missingRows(metrics) && element("span", "problem", causes.map(([cause, count]) => `${format(count)} ${cause}`).join(", ")),
      percent(metrics.accuracy),
      metrics.reward_mean,
      ...ks.map((k) => percent(metrics.pass_at_k[k])),
      metrics.response_tokens_mean,
      percent(metrics.truncated_fraction),
      metrics.replaced_rollouts,
    ]);
  });
  const headings = ["model step", "rows", "no result", "accuracy", "reward", ...ks.map((k) => `pass@${k}`), "tokens", "cut off", "replaced"];
  fillTable(byId("evaluations"), headings, rows, "Nothing has been evaluated. The config's eval_tasks say what to evaluate, and when.");
}

const reading = loader(readEvaluations, show, (error) => showProblem(byId("evaluations-problem"), error));

export const refresh = () => reading.ifChanged(moment());
export const enter = () => reading.now(moment());
