// The browser for groups: a query, a page of matches, and one group's rollouts.

import { byId, element, fillTable, format, get, showProblem } from "./page.js";

const PAGE = 12;
const SHADES = 6; // style.css has this many.

let where = "";
let offset = 0;
let chosen = null;

export async function listGroups() {
  try {
    const { total, groups } = await get("groups", { where, offset, limit: PAGE, order: "newest" });
    const rows = groups.map((group) => [
      element("button", "link", String(group.group_id)),
      ...[group.task_name, group.status, group.reward_mean, group.response_tokens],
      ...[group.staleness, group.attempts],
    ]);
    const headings = ["id", "task", "status", "reward", "tokens", "staleness", "attempts"];
    fillTable(byId("groups"), headings, rows, "No group matches.").forEach((row, index) => {
      row.classList.toggle("chosen", groups[index].group_id === chosen);
      row.addEventListener("click", () => showGroup(groups[index].group_id, row));
    });
    byId("found").textContent = groups.length ? `${offset + 1} to ${offset + groups.length} of ${total}` : "";
    byId("newer").disabled = offset === 0;
    byId("older").disabled = offset + PAGE >= total;
    showProblem(byId("search-problem"), null);
  } catch (error) {
    showProblem(byId("search-problem"), error);
  }
}

// A query may have to read every record, so only the plain first page follows the run by itself.
export const followsRun = () => !where && !offset && !byId("groups").matches(":hover, :focus-within");

function shaded(modelStep, text) {
  const span = element("span", modelStep < 0 ? "unsampled" : `shade-${modelStep % SHADES}`, text);
  span.title = stepName(modelStep);
  return span;
}

const stepName = (modelStep) => (modelStep < 0 ? "not sampled" : `model step ${modelStep}`);

function describeRollout(rollout) {
  const tokens = rollout.segments.reduce((sum, segment) => sum + segment.tokens, 0);
  const parts = Object.entries(rollout.reward_parts).map(([name, value]) => `${name} ${format(value)}`);
  const facts = [`reward ${format(rollout.reward)}`, ...parts, `${format(tokens)} tokens`];
  return [
    element("h3", "", [...facts, rollout.finish_reason ?? rollout.status].join(" · ")),
    ...(rollout.error ? [element("p", "problem", rollout.error)] : []),
    element("pre", "", ...rollout.segments.map((segment) => shaded(segment.model_step, segment.text))),
  ];
}

async function showGroup(id, row) {
  chosen = id;
  for (const other of byId("groups").rows) other.classList.toggle("chosen", other === row);
  try {
    const group = await get(`groups/${id}`);
    const steps = new Set(group.rollouts.flatMap((r) => r.segments.map((segment) => segment.model_step)));
    const label = group.label === null ? "" : ` · label ${JSON.stringify(group.label)}`;
    byId("group").replaceChildren(
      element("h2", "", `Group ${id} · row ${group.row}${label}`),
      element("p", "key", ...[...steps].sort((a, b) => a - b).map((step) => shaded(step, stepName(step)))),
      element("pre", "quiet", group.prompt),
      ...group.rollouts.flatMap(describeRollout),
    );
  } catch (error) {
    byId("group").replaceChildren(element("p", "problem", error.message));
  }
}

function turnTo(newOffset) {
  offset = Math.max(0, newOffset);
  listGroups();
}

byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  where = byId("where").value.trim();
  turnTo(0);
});
byId("newer").addEventListener("click", () => turnTo(offset - PAGE));
byId("older").addEventListener("click", () => turnTo(offset + PAGE));
