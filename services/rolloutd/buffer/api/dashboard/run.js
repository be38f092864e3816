// What the page knows of the run, and where each of its figures comes from.

import { addressOf, current } from "./address.js";
import { get } from "./api.js";

const RECENT_STEPS = 500;

export const OUTCOMES = ["delivered", "evaluated", "filtered", "failed", "dropped", "expired", "replaced", "discarded"];

// `status` is null with no live run. `history` is null if there is none, and undefined until asked.
export const run = { status: null, history: undefined };

export const chosenBranch = () => current().branch ?? run.history?.branch;
export const isPresent = () => !run.history || chosenBranch() === run.history.branch;
const isLive = () => Boolean(run.status) && isPresent();

// A rewind gives a step's number to another batch. So a link lasts only if it names its branch.
export function pinBranch() {
  if (run.history?.branch) history.replaceState(null, "", addressOf({ ...current(), branch: chosenBranch() }));
}

// The address of some finished groups. With no history, the buffer may still hold them.
export function finishedGroups({ step, outcome, ...filters }) {
  if (!run.history) return { view: "groups", train_step: step, status: outcome === "delivered" ? "archived" : outcome, ...filters };
  return { view: "steps", branch: chosenBranch(), step, outcome, ...filters };
}

// It changes whenever there may be more to draw. A rewind changes the version.
export function moment() {
  const last = run.history?.branches.find(({ name }) => name === chosenBranch())?.last_step;
  const { train_step, weights_version, evaluated_at } = isLive() ? run.status : {};
  return [chosenBranch(), last, train_step, weights_version, evaluated_at].join();
}

let older = { steps: [] };

// Every step of the chosen branch. A live run has its newest at hand, so the rest is read only once.
export async function readSteps() {
  const branch = chosenBranch();
  if (!isLive()) return (await get("history/steps", { branch })).steps;
  const { batches } = await get("batches", { limit: RECENT_STEPS });
  const first = batches[0]?.train_step ?? run.status.train_step + 1;
  if (first === 1 || !run.history) return batches;
  if (older.branch !== branch || !older.steps.some((step) => step.train_step >= first - 1)) {
    older = { branch, ...(await get("history/steps", { branch })) };
  }
  return [...older.steps.filter((step) => step.train_step < first), ...batches];
}

export async function readEvaluations() {
  const asked = isLive() ? get("evaluations") : get("history/evaluations", { branch: chosenBranch() });
  return (await asked).evaluations;
}

export const tasksIn = (steps) => [...new Set(steps.flatMap((step) => Object.keys(step.stats.task_results)))].sort();
