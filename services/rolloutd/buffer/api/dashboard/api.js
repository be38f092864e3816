// Calling the buffer, with the token that this tab was given.

const TIMEOUT_MS = 120_000; // Longer than the buffer lets a search take.
const SENDABLE = /^[!-~]+$/; // Every real token is like this, and a header can hold little else.

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (text) => sessionStorage.setItem("token", text),
  forget: () => sessionStorage.removeItem("token"),
};

const failure = (message, status) => Object.assign(new Error(message), { status });

// An error's `status` is that of the reply. It is undefined if none came.
async function call(path, parameters, timeoutMs, options) {
  const given = token.get();
  if (given !== null && !SENDABLE.test(given)) throw failure("the token is wrong", 401);
  const present = Object.entries(parameters).filter(([, value]) => value !== undefined && value !== null);
  let response, body;
  try {
    response = await fetch(`v1/${path}?${new URLSearchParams(present)}`, {
      ...options,
      headers: given ? { Authorization: `Bearer ${given}` } : {},
      signal: AbortSignal.timeout(timeoutMs),
    });
    body = await response.json();
  } catch (cause) {
    throw failure(`The buffer does not answer (${response ? `HTTP ${response.status}` : cause.message}).`);
  }
  if (!response.ok) throw failure(body.error?.message ?? `HTTP ${response.status}`, response.status);
  return body;
}

export const get = (path, parameters = {}, timeoutMs = TIMEOUT_MS) => call(path, parameters, timeoutMs, {});
export const post = (path, body) => call(path, {}, TIMEOUT_MS, { method: "POST", body: JSON.stringify(body) });

// Wraps `load`, whose result goes to `show` and whose error to `fail`. `now` drops the result of any
// earlier call. `soon` is for refreshing: it leaves the buffer idle for ten times what the last call took.
// `ifChanged` refreshes unless the last call had the same `key`, and succeeded.
export function loader(load, show, fail) {
  let [latest, restsUntil, loaded] = [0, 0, undefined];
  async function now(key) {
    const [own, began] = [++latest, performance.now()];
    [restsUntil, loaded] = [Infinity, key];
    const [result, error] = await load().then((value) => [value], (cause) => [null, cause]);
    if (own !== latest) return;
    restsUntil = performance.now() + Math.min(30_000, 10 * (performance.now() - began));
    if (!error) return show(result);
    loaded = undefined;
    fail(error);
  }
  const soon = (key) => performance.now() >= restsUntil && now(key);
  return { now, soon, ifChanged: (key) => key !== loaded && soon(key) };
}
