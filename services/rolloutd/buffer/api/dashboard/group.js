// One group: its error, its prompt, and each rollout as a conversation or as tokens.

import { current, goTo, linkTo, linkWith } from "./address.js";
import { get, loader } from "./api.js";
import { conversation } from "./conversation.js";
import { asText, byId, counted, element, format, sum, update } from "./page.js";

const SHADES = 6; // style.css has this many.
const OPEN_ROLLOUTS = 16;
const MOVING = ["init", "running", "aborted", "expired", "completed"];

const pane = byId("group");
let [id, group] = [null, null]; // A group that has left the buffer gains `whyGone`.

const stepName = (modelStep) => (modelStep < 0 ? "not sampled" : `model step ${modelStep}`);

function shaded(modelStep, text) {
  const shade = modelStep < 0 ? "unsampled" : `shade-${modelStep % SHADES}`;
  return element("span", { class: shade, title: stepName(modelStep) }, text);
}

function tokens(rollout) {
  return rollout.sequences.map((sequence, place) => {
    const turns = rollout.turns.filter((turn) => turn.sequence === place).length;
    const title = `Sequence ${place + 1} of ${rollout.sequences.length} · ${counted(turns, "turn")}`;
    return [
      rollout.sequences.length > 1 && element("h4", "", title, sequence.cause && ` · ${sequence.cause}`),
      sequence.prompt !== null && element("pre", "quiet", sequence.prompt),
      element("pre", "tokens", rollout.segments.filter((segment) => segment.sequence === place).map((segment) => shaded(segment.model_step, segment.text))),
    ];
  });
}

function notes(title, values) {
  const entries = Object.entries(values ?? {});
  const pair = ([name, value]) => [element("dt", "", name), element("dd", "", element("pre", "", asText(value)))];
  return entries.length > 0 && element("div", "notes", element("h4", "", title), element("dl", "", entries.map(pair)));
}

const ownMessages = (rollout) => rollout.messages.slice(group.messages.length);

function describeRollout(rollout, place, asTokens) {
  const { judge, ...metadata } = rollout.metadata;
  const facts = [
    `reward ${format(rollout.reward)}`,
    ...Object.entries(rollout.reward_parts).map(([name, value]) => `${name} ${format(value)}`),
    counted(sum(rollout.segments.map((segment) => segment.tokens)), "token"),
    rollout.turns.length > 1 && counted(rollout.turns.length, "turn"),
    rollout.sequences.length > 1 && counted(rollout.sequences.length, "sequence"),
    rollout.status === "failed" ? "failed" : (rollout.finish_reason ?? rollout.status),
  ];
  return element(
    "details",
    { class: "rollout", open: place < OPEN_ROLLOUTS && "" },
    element("summary", rollout.error ? "problem" : "", `Rollout ${place + 1} · ${facts.filter(Boolean).join(" · ")}`),
    rollout.error !== group.error && rollout.error && element("pre", "problem", rollout.error),
    asTokens || !ownMessages(rollout).length ? tokens(rollout) : conversation(ownMessages(rollout), group.images),
    notes("The judge's notes", judge?.constructor === Object ? judge : judge && { notes: judge }),
    notes("Metadata", metadata),
  );
}

function head(...parts) {
  const view = current();
  const choice = (name, text) => linkWith({ as: name }, text, { "aria-current": (view.as ?? null) === name && "true" });
  const actions = [
    group && [choice(null, "Conversation"), choice("tokens", "Tokens")],
    linkWith({ full: view.full ? null : 1 }, view.full ? "Show the list" : "Fill the page"),
    linkWith({ group: null, full: null }, "Close"),
  ];
  return element("div", "head", element("h2", "", `Group ${id}`, parts), element("nav", "", actions));
}

function show() {
  const asTokens = current().as === "tokens";
  const steps = [...new Set(group.rollouts.flatMap((rollout) => rollout.segments).map((segment) => segment.model_step))];
  const sameRow = linkTo({ view: "groups", task_name: group.task_name, row: group.row, group: id }, `row ${group.row}`);
  const facts = [
    group.train_step && `batch ${group.train_step}`,
    `epoch ${group.epoch}`,
    group.data_source,
    group.label !== null && `label ${JSON.stringify(group.label)}`,
  ];
  update(
    pane,
    head(" ", element("span", `state-${group.status}`, group.status)),
    group.whyGone && element("p", "held", group.whyGone),
    group.error && element("pre", "problem group-error", group.error),
    element("p", "quiet facts", `${group.task_name} · `, sameRow, facts.filter(Boolean).map((fact) => ` · ${fact}`)),
    asTokens && element("p", "key", steps.sort((a, b) => a - b).map((step) => shaded(step, stepName(step)))),
    element("div", "", asTokens || !group.messages.length ? element("pre", "quiet", group.prompt) : conversation(group.messages, group.images)),
    group.rollouts.map((rollout, place) => describeRollout(rollout, place, asTokens)),
  );
}

const reading = loader(
  async () => (id ? get(`groups/${encodeURIComponent(id)}`) : null),
  (read) => {
    group = read;
    if (group) show();
  },
  (error) => {
    // A group that was on the page stays there for its reader.
    if (group && error.status === 404) group = { ...group, status: "gone", whyGone: error.message };
    if (group) show();
    else update(pane, head(), element("p", "problem", error.message));
  },
);

export function reveal() {
  pane.scrollTop = 0;
  pane.focus({ preventScroll: true });
  pane.scrollIntoView({ block: "nearest" });
}

export function refresh() {
  if (id && MOVING.includes(group?.status)) reading.soon();
}

export async function enter() {
  const [wanted, left] = [current().group, id];
  pane.classList.toggle("empty", !wanted);
  if (wanted && wanted === id && group) return show();
  [id, group] = [wanted, null];
  pane.replaceChildren(element("p", "quiet", id ? `Reading group ${id}…` : "Choose a group to read its rollouts."));
  await reading.now();
  if (id && id === wanted) reveal();
  if (!id && left) document.querySelector(`tr[data-group="${CSS.escape(left)}"] a`)?.focus();
}

pane.addEventListener("keydown", (event) => {
  if (event.key === "Escape") goTo({ ...current(), group: null, full: null });
});
