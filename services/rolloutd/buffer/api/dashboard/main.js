// Keeps the page in step with the run and with the address.

import { addressOf, current, goTo } from "./address.js";
import { get, loader, token } from "./api.js";
import { showBanner, showLosses } from "./banner.js";
import * as evaluations from "./evaluations.js";
import { CLOSED } from "./group.js";
import * as groups from "./groups.js";
import * as overview from "./overview.js";
import { byId, element, showProblem, update } from "./page.js";
import * as prompts from "./prompts.js";
import { chosenBranch, isPresent, pinBranch, run } from "./run.js";
import * as search from "./search.js";

const REFRESH_MS = 1000;
const STATUS_TIMEOUT_MS = 3000;
// A view's module has `enter`, for a new address, and `refresh`, for a new status.
const VIEWS = {
  overview: { module: overview },
  steps: { module: groups, needs: "history" },
  search: { module: search, needs: "history" },
  evaluations: { module: evaluations },
  prompts: { module: prompts, needs: "status" },
  groups: { module: groups, needs: "status" },
};

let [answeredAt, entered, historyError] = [null, null, null];

const canShow = (name) => Object.hasOwn(VIEWS, name) && (!VIEWS[name].needs || Boolean(run[VIEWS[name].needs]));

function showBranches(needs) {
  const branches = run.history?.branches ?? [];
  const option = ({ name, first_step: first, last_step: last }, place) =>
    element("option", { value: name, title: name }, `Branch ${place + 1}: ${last === null ? "no steps" : `${first} to ${last}`}`);
  update(byId("branch"), branches.map(option));
  byId("branch").title = chosenBranch();
  byId("branch").classList.toggle("held", !isPresent());
  if (byId("branch").value !== chosenBranch()) byId("branch").value = chosenBranch();
  byId("branch").hidden = branches.length < 2 || needs === "status";
}

function showView() {
  // A link into the buffer outlives the run, as the history has the same groups.
  if (current().view === "groups" && !run.status) return goTo({ ...current(), view: "steps" }, { replace: true });
  const name = canShow(current().view) ? current().view : "overview";
  if (VIEWS[name].needs === "history") pinBranch();
  for (const part of document.querySelectorAll("[data-views]")) part.hidden = !part.dataset.views.split(" ").includes(name);
  for (const [view, { needs }] of Object.entries(VIEWS)) {
    const href = addressOf({ view, branch: isPresent() || needs === "status" ? null : chosenBranch() });
    Object.assign(byId(`tab-${view}`), { href, hidden: !canShow(view), ariaCurrent: view === name ? "page" : null });
  }
  showBranches(VIEWS[name].needs);
  const isNew = entered !== name + location.hash;
  entered = name + location.hash;
  VIEWS[name].module[isNew ? "enter" : "refresh"]();
}

function showRun() {
  const { status, history } = run;
  document.title = `${(status ?? history).run} · rolloutd`;
  update(byId("run"), (status ?? history).run);
  const facts = status ? { strategy: status.strategy, "train step": status.train_step, "model step": status.model_step } : { history: "no live run" };
  update(byId("facts"), Object.entries(facts).map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))));
  byId("banner").hidden = !status;
  if (status) showBanner(status, historyError);
  showLosses(history?.losses ?? []);
  showView();
}

function showFailure(error) {
  if (error.status === 401) {
    return showProblem(byId("problem"), token.get() === null ? null : new Error("The token is wrong."));
  }
  const since = answeredAt ? ` The figures are from ${answeredAt.toLocaleTimeString()}.` : "";
  showProblem(byId("problem"), new Error(`${error.message.replace(/\.?$/, ".")}${since}`));
  if (run.status) overview.showWorkers(run.status, true);
}

// A history that cannot be read must not hide the live run.
const branches = loader(
  () => get("history"),
  (history) => ([run.history, historyError] = [history, null]),
  (error) => {
    historyError = error.status === 404 ? null : error;
    if (error.status !== 401) run.history ??= null;
  },
);

async function read() {
  if (run.history === undefined) await branches.now();
  else if (run.history || historyError) branches.soon();
  if (run.history === undefined && historyError) throw historyError; // Nothing says yet whether there is a run.
  if (run.history?.live !== false) run.status = await get("status", {}, STATUS_TIMEOUT_MS);
  else if (historyError) throw historyError;
  answeredAt = new Date();
}

async function refresh() {
  const error = await read().then(() => null, (failure) => failure);
  const isLockedOut = error?.status === 401;
  byId("login").hidden = !isLockedOut;
  byId("sign-out").hidden = token.get() === null;
  byId("tabs").hidden = document.querySelector("main").hidden = isLockedOut || !answeredAt;
  document.body.classList.toggle("old", Boolean(error));
  if (error) return showFailure(error);
  showProblem(byId("problem"), null);
  if (run.history !== undefined) showRun();
}

async function follow() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(follow, REFRESH_MS);
  }
}

addEventListener("hashchange", () => answeredAt && showView());

byId("branch").addEventListener("change", ({ target }) => {
  goTo({ ...current(), branch: target.value, offset: null, ...CLOSED });
});

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(byId("token").value.trim());
  byId("token").value = "";
});

byId("sign-out").addEventListener("click", () => {
  token.forget();
  location.reload();
});

follow();
