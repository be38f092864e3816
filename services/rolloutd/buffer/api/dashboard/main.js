// Keeps the page in step with the run.

import { drawCharts } from "./charts.js";
import { followsRun, listGroups } from "./groups.js";
import { byId, element, fillTable, get, showProblem } from "./page.js";

const REFRESH_MS = 1000;
const CHARTED_STEPS = 500;
const STATUSES = ["running", "completed", "aborted", "expired", "failed", "filtered"];

let charted = null;

function showStatus(status) {
  document.title = `${status.run} · rolloutd`;
  byId("run").textContent = status.run;
  const facts = { strategy: status.strategy, "train step": status.train_step, "model step": status.model_step };
  byId("facts").replaceChildren(
    ...Object.entries(facts).flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]),
  );
  const waited = status.waiting_s === null ? "" : ` (${status.waiting_s.toFixed(0)} s so far)`;
  byId("waiting").textContent = `Batch ${status.train_step + 1} waits for ${status.waiting_for}${waited}.`;

  const tasks = Object.entries(status.tasks).map(([name, task]) => [
    ...[name, task.epoch, task.position],
    ...STATUSES.map((key) => task.counts[key]),
    Object.values(task.undelivered_prompts).reduce((sum, count) => sum + count, 0),
    task.last_error ?? "",
  ]);
  fillTable(byId("tasks"), ["task", "epoch", "rows drawn", ...STATUSES, "undelivered", "last error"], tasks, "");
  const workers = status.workers.map((w) => [w.name, element("span", w.state, w.state), w.weights_version, w.error ?? ""]);
  fillTable(byId("workers"), ["worker", "state", "weights", "error"], workers, "No inference service is connected.");
}

async function refresh() {
  const status = await get("status");
  document.querySelector("main").hidden = false;
  showStatus(status);
  const moment = `${status.train_step} ${status.weights_version}`; // A rewind changes the version.
  if (moment !== charted) {
    drawCharts((await get("batches", { limit: CHARTED_STEPS })).batches);
    charted = moment;
  }
  if (followsRun()) await listGroups();
}

async function follow() {
  const error = document.hidden ? null : await refresh().catch((failure) => failure);
  showProblem(byId("problem"), error);
  byId("login").hidden = error?.status !== 401;
  setTimeout(follow, REFRESH_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
});

follow();
