// One group: its error, its prompt, and each rollout as a conversation or as tokens.

import { current, goTo, linkTo, linkWith } from "./address.js";
import { get, loader } from "./api.js";
import { conversation, notes } from "./conversation.js";
import { byId, counted, element, format, hue, sum, update } from "./page.js";
import { chosenBranch, finishedGroups, run } from "./run.js";

export const CLOSED = { group: null, entry: null, full: null, rollout: null, mark: null };
const OPEN_ROLLOUTS = 16;
const REPEATED_TOKEN = /((<[^<>\s]{1,40}>|\[[A-Z_]{1,20}\])\2{7,})/; // As stands for an image.

const pane = byId("group");
// `kept` names a branch and an entry of the history, as an id can recur there. A group that has left the buffer gains `whyGone`.
let [id, kept, group] = [null, {}, null];
let modelSteps = []; // Those that wrote the group, in order. Each has a hue by its place here.

const stepName = (modelStep) => (modelStep < 0 ? "not sampled" : `model step ${modelStep}`);

function withRunsFolded(text) {
  const parts = text.split(REPEATED_TOKEN); // Text, a run, its token, text, and so on.
  return parts.map((part, place) => {
    if (place % 3 !== 1) return place % 3 === 0 && part;
    const token = parts[place + 1];
    return element("details", "run", element("summary", "", `${token} × ${format(part.length / token.length)}`), part);
  });
}

function shaded(modelStep, text) {
  const look = modelStep < 0 ? { class: "unsampled" } : { class: "sampled", style: `--hue: ${hue(modelSteps.indexOf(modelStep))}` };
  return element("span", { ...look, title: stepName(modelStep) }, withRunsFolded(text));
}

function sequenceHeading(rollout, place) {
  const { cause, role } = rollout.sequences[place];
  const turns = counted(rollout.turns.filter((turn) => turn.sequence === place).length, "turn");
  const facts = [`Sequence ${place + 1} of ${rollout.sequences.length}`, turns, role, cause];
  return (rollout.sequences.length > 1 || role !== "") && element("h4", "", facts.filter(Boolean).join(" · "));
}

function tokens(rollout) {
  return rollout.sequences.map((sequence, place) => [
    sequenceHeading(rollout, place),
    sequence.prompt && element("pre", "quiet", withRunsFolded(sequence.prompt)),
    element("pre", "tokens", rollout.segments.filter((segment) => segment.sequence === place).map((segment) => shaded(segment.model_step, segment.text))),
  ]);
}

// A rollout's own messages are only its last conversation. Its sequences have every turn.
function turns(rollout) {
  const last = conversation(rollout.messages.slice(group.messages.length), group.images);
  if (rollout.sequences.some((sequence) => sequence.messages.length)) {
    return [
      rollout.sequences.map((sequence, place) => [
        sequenceHeading(rollout, place),
        conversation([...(sequence.prompt ? [{ role: "context", content: sequence.prompt }] : []), ...sequence.messages], {}),
      ]),
      last.length > 0 && element("details", "last", element("summary", "quiet", "The last conversation, as the agent sent it"), last),
    ];
  }
  const hasMore = rollout.turns.length > rollout.messages.filter((message) => message.role === "assistant").length;
  return last.length && !hasMore ? last : element("pre", "tokens", rollout.response || rollout.segments.map((segment) => segment.text));
}

function describeRollout(rollout, place, asTokens) {
  const { judge, role_turns: roleTurns, ...metadata } = rollout.metadata;
  const length = sum(rollout.segments.map((segment) => segment.tokens));
  const rewards = group.rollouts.map((other) => other.reward).filter((reward) => reward !== null);
  const lead = rollout.reward === null || new Set(rewards).size < 2 ? 0 : rollout.reward - sum(rewards) / rewards.length;
  const title = { 1: "Above the group's mean", [-1]: "Below the group's mean" }[Math.sign(lead)];
  const reward = rollout.reward !== null && element("span", { class: "reward", "data-lead": Math.sign(lead), title }, `reward ${format(rollout.reward)}`);
  const facts = [
    ...Object.entries(rollout.role_rewards).sort().map(([role, value]) => `${role}'s reward ${format(value)}`),
    ...Object.entries(rollout.reward_parts).sort().map(([name, value]) => `${name} ${format(value)}`),
    length > 0 && counted(length, "token"),
    rollout.turns.length > 1 && counted(rollout.turns.length, "turn"),
    rollout.sequences.length > 1 && counted(rollout.sequences.length, "sequence"),
    rollout.status === "failed" ? "failed" : (rollout.finish_reason ?? rollout.status),
  ];
  return element(
    "details",
    { class: "rollout", "data-rollout": rollout.rollout_id, open: place < OPEN_ROLLOUTS && "" },
    element("summary", rollout.error ? "problem" : "", `Rollout ${place + 1} `, reward, element("span", "quiet", ` ${facts.filter(Boolean).join(" · ")}`)),
    rollout.error !== group.error && rollout.error && element("pre", "problem", rollout.error),
    asTokens ? tokens(rollout) : turns(rollout),
    Array.isArray(roleTurns) && element("details", "roles", element("summary", "quiet", "Every role's turns, in order"), conversation(roleTurns, {})),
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
    linkWith(CLOSED, "Close"),
  ];
  return element("div", "head", element("h2", "", `Group ${id}`, parts), element("nav", "", actions));
}

// Marks what a search found, with no change to the text.
function markMatches(text) {
  const [ranges, walker] = [[], document.createTreeWalker(pane, NodeFilter.SHOW_TEXT)];
  while (text && walker.nextNode()) {
    const node = walker.currentNode;
    if (!node.parentElement.closest(".rollout pre")) continue;
    for (let at = node.data.indexOf(text); at >= 0; at = node.data.indexOf(text, at + text.length)) {
      ranges.push(new StaticRange({ startContainer: node, startOffset: at, endContainer: node, endOffset: at + text.length }));
    }
  }
  CSS.highlights?.set("found", ranges.reduce((all, range) => all.add(range), new Highlight()));
}

function show() {
  const asTokens = current().as === "tokens";
  const steps = [...new Set(group.rollouts.flatMap((rollout) => rollout.segments).map((segment) => segment.model_step))].sort((a, b) => a - b);
  modelSteps = steps.filter((step) => step >= 0);
  const sameRow = linkTo(finishedGroups({ task_name: group.task_name, row: group.row }), `row ${group.row}`, { title: "This prompt at every step" });
  const facts = [group.train_step && `step ${group.train_step}`, `epoch ${group.epoch}`, group.data_source];
  const isText = group.prompt && (asTokens || !group.messages.length);
  update(
    pane,
    head(" ", element("span", `state-${group.status}`, group.outcome || group.status)),
    group.whyGone && element("p", "held", group.whyGone),
    group.error && element("pre", "problem group-error", group.error),
    element("p", "quiet facts", `${group.task_name} · `, sameRow, facts.filter(Boolean).map((fact) => ` · ${fact}`)),
    asTokens && element("p", "key", steps.map((step) => shaded(step, stepName(step)))),
    element("div", "", isText ? element("pre", "quiet", withRunsFolded(group.prompt)) : conversation(group.messages, group.images)),
    element("div", "of-row", notes("The row", { label: group.label, ...group.metadata })),
    group.rollouts.map((rollout, place) => describeRollout(rollout, place, asTokens)),
  );
  markMatches(current().mark);
}

const reading = loader(
  async () => (id ? get(`groups/${encodeURIComponent(id)}`, kept) : null),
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
  const wanted = pane.querySelector(`[data-rollout="${CSS.escape(current().rollout ?? "")}"]`);
  pane.scrollTop = 0;
  pane.focus({ preventScroll: true });
  pane.scrollIntoView({ block: "nearest" });
  if (wanted) Object.assign(wanted, { open: true }).scrollIntoView({ block: "nearest" });
}

// Any group in the buffer that was not delivered may yet change, if only by a requeue.
export function refresh() {
  if (id && !kept.branch && run.status && group && group.status !== "archived") reading.soon();
}

export async function enter() {
  const [view, left] = [current(), id];
  const [wanted, place] = [view.group, view.view === "groups" ? {} : { branch: chosenBranch(), entry: view.entry }];
  pane.classList.toggle("empty", !wanted);
  byId("reader").classList.toggle("filled", Boolean(wanted && view.full));
  if (wanted && wanted === id && JSON.stringify(place) === JSON.stringify(kept) && group) {
    show();
    return view.rollout && reveal();
  }
  [id, kept, group] = [wanted, place, null];
  pane.replaceChildren(element("p", "quiet", id && `Reading group ${id}…`));
  await reading.now();
  if (id && id === wanted) reveal();
  if (!id && left) document.querySelector(`#reader > :not([hidden]) [data-opens="${CSS.escape(left)}"]`)?.focus();
}

pane.addEventListener("keydown", (event) => {
  if (event.key === "Escape") goTo({ ...current(), ...CLOSED });
});
