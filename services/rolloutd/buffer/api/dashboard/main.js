// Keeps the page in step with the run and with the address.

import { current } from "./address.js";
import { get, token } from "./api.js";
import { showBanner } from "./banner.js";
import * as groups from "./groups.js";
import * as overview from "./overview.js";
import { byId, element, showProblem, update } from "./page.js";
import * as prompts from "./prompts.js";

const REFRESH_MS = 1000;
const STATUS_TIMEOUT_MS = 3000;
// A view has `enter`, for a new address, and `refresh`, for a new status.
const VIEWS = { overview, groups, prompts };

let [status, statusAt, entered] = [null, null, null];

function showView() {
  const name = Object.hasOwn(VIEWS, current().view) ? current().view : "overview";
  for (const other of Object.keys(VIEWS)) {
    byId(`view-${other}`).hidden = other !== name;
    byId(`tab-${other}`).ariaCurrent = other === name ? "page" : null;
  }
  if (entered === location.hash) VIEWS[name].refresh(status);
  else VIEWS[name].enter(status);
  entered = location.hash;
}

function showStatus() {
  document.title = `${status.run} · rolloutd`;
  update(byId("run"), status.run);
  const facts = { strategy: status.strategy, "train step": status.train_step, "model step": status.model_step };
  update(byId("facts"), Object.entries(facts).map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))));
  showBanner(status);
  showView();
}

function showFailure(error) {
  if (error.status === 401) {
    return showProblem(byId("problem"), token.get() === null ? null : new Error("The token is wrong."));
  }
  const since = statusAt ? ` The figures are from ${statusAt.toLocaleTimeString()}.` : "";
  showProblem(byId("problem"), new Error(`${error.message.replace(/\.?$/, ".")}${since}`));
  if (status) overview.showWorkers(status, true);
}

async function refresh() {
  let error = null;
  try {
    [status, statusAt] = [await get("status", {}, STATUS_TIMEOUT_MS), new Date()];
  } catch (failure) {
    error = failure;
  }
  const isLockedOut = error?.status === 401;
  byId("login").hidden = !isLockedOut;
  byId("sign-out").hidden = token.get() === null;
  byId("tabs").hidden = document.querySelector("main").hidden = isLockedOut || !status;
  document.body.classList.toggle("old", Boolean(error));
  if (error) return showFailure(error);
  showProblem(byId("problem"), null);
  showStatus();
}

async function follow() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(follow, REFRESH_MS);
  }
}

addEventListener("hashchange", () => status && showView());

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
