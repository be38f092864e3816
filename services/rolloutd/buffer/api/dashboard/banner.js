// What the run waits for, and each trouble with what to do about it.

import { linkTo } from "./address.js";
import { token } from "./api.js";
import { byId, code, counted, element, update } from "./page.js";

const httpAddress = () => new URL(".", location).href;

function curl(path, body) {
  const header = token.get() ? ' -H "Authorization: Bearer $ROLLOUTD_TOKEN"' : "";
  return `curl${header} ${httpAddress()}v1/${path} -d '${JSON.stringify(body)}'`;
}

// Each trouble is a headline, the advice, and perhaps an error's text.
function* troubles(status, historyError) {
  const waitsFor = (start) => status.waiting_for.startsWith(start);
  if (waitsFor("a decision")) yield ["The config has changed under this run.", "Nothing is generated until you decide."];
  if (waitsFor("room in Redis")) yield ["Redis is full.", ["Raise its maxmemory, or lower ", code("retain_batches"), "."]];
  if (waitsFor("a requeue")) {
    const requeue = code(curl("groups/requeue", { where: { status: "failed" }, confirm: true }));
    yield ["Most prompts failed.", ["Look at ", linkTo({ view: "groups", status: "failed" }, "their groups"), ", fix the cause, and run ", requeue]];
  }
  if (status.history_error) yield ["The history cannot be written.", `Batches go on. It has lost ${counted(status.history_lost_rollouts, "rollout")} so far.`, status.history_error];
  if (historyError) yield ["The history cannot be read.", "Only the live run is shown.", historyError.message];
  if (status.paused) {
    yield ["Production is paused.", ["To go on, call ", code("continue_produce()"), " or run ", code(curl("continue", {}))]];
  }
  if (status.update_error) {
    const advice = ["Fix the weights, and call ", code("update_weights"), " again."];
    yield ["The last weight update failed.", advice, status.update_error];
  }
  const lost = status.lost_workers;
  if (lost.length) {
    const advice = `Read the log of the inference service of ${lost.join(", ")}, and start it again.`;
    yield [`${counted(lost.length, "worker")} left the run.`, advice];
  } else if (!status.workers.length && waitsFor("a worker")) {
    yield ["No worker is connected.", ["Start one with ", code("rolloutd inference run.yaml"), "."]];
  }
  const failed = status.workers.filter((worker) => worker.state === "failed");
  if (failed.length) {
    const advice = ["A failed worker gets no work. Try its node with ", code("rolloutd doctor run.yaml"), "."];
    yield [`${failed.length} of ${counted(status.workers.length, "worker")} failed.`, advice, `${failed[0].name}: ${failed[0].error}`];
  }
  for (const [name, task] of Object.entries(status.tasks)) {
    if (!task.suspended) continue;
    const groups = linkTo({ view: "groups", task_name: name }, "its groups");
    yield [`Task ${name} is suspended.`, ["Look at ", groups, ", fix the cause, and ask for the batch again."]];
  }
}

export function showBanner(status, historyError) {
  const found = [...troubles(status, historyError)];
  const waited = status.waiting_s === null ? "" : ` (${status.waiting_s.toFixed(0)} s so far)`;
  byId("banner").classList.toggle("trouble", found.length > 0);
  const limit = status.limited_by && element("span", "quiet", ` The ${status.limited_by} held the last steps back most.`);
  update(byId("waiting"), `Batch ${status.train_step + 1} waits for ${status.waiting_for}${waited}.`, limit);
  update(
    byId("troubles"),
    found.map(([headline, advice, error]) =>
      element("li", "", element("strong", "", headline), " ", advice, error && element("pre", "problem", error)),
    ),
  );
}

// A search that finds nothing must not pass for proof where the history has holes.
export function showLosses(losses) {
  byId("losses").hidden = !losses.length;
  const describe = (loss) => `${counted(loss.rollouts, "rollout")} of steps ${loss.first_step} to ${loss.last_step} (${loss.reason})`;
  const others = losses.length > 3 && `, and has ${counted(losses.length - 3, "earlier gap")}`;
  update(byId("losses"), "The history lacks ", losses.slice(-3).map(describe).join("; "), others, ".");
}

export function showFirstCall(status, config) {
  const address = `${location.hostname}:${config.buffer.grpc_port}`;
  const step = status.train_step + 1;
  const options = config.tls ? ", tls=True" : "";
  update(
    byId("first-call"),
    element("h2", "", "No batch has been taken yet"),
    element("p", "", "The trainer's address for this run is ", code(address), ". Ask for a batch, and charts appear here."),
    element("pre", "sample", `import rolloutd\n\nbuffer = rolloutd.Client("${address}"${options})\n`,
      `batch = buffer.produce_batch(batch_size=4, train_step=${step})`),
    element("pre", "sample", curl("batches", { batch_size: 4, train_step: step })),
  );
}
