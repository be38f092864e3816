// Calling the buffer, with the token that this tab was given.

const SENDABLE = /^[!-~]+$/; // Every real token is like this, and a header can hold little else.

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (text) => sessionStorage.setItem("token", text),
  forget: () => sessionStorage.removeItem("token"),
};

const failure = (message, status) => Object.assign(new Error(message), { status });

// An error's `status` is that of the reply. It is undefined if none came.
export async function get(path, parameters = {}, timeoutMs = 30_000) {
  const given = token.get();
  if (given !== null && !SENDABLE.test(given)) throw failure("the token is wrong", 401);
  const present = Object.entries(parameters).filter(([, value]) => value !== undefined);
  let response, body;
  try {
    response = await fetch(`v1/${path}?${new URLSearchParams(present)}`, {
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

// Wraps `load`, whose result goes to `show` and whose error to `fail`. `now` drops the result of any
// earlier call. `soon` is for refreshing: it leaves the buffer idle for ten times what the last call took.
export function loader(load, show, fail) {
  let [latest, restsUntil] = [0, 0];
  async function now() {
    const [own, began] = [++latest, performance.now()];
    restsUntil = Infinity;
    const outcome = await load().then((result) => () => show(result), (error) => () => fail(error));
    if (own !== latest) return;
    restsUntil = performance.now() + Math.min(30_000, 10 * (performance.now() - began));
    outcome();
  }
  return { now, soon: () => performance.now() >= restsUntil && now() };
}
