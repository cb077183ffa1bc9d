// Talks to the server. The key lasts as long as the tab, and travels in a header, never in a cookie or a URL.

const KEY = "tinsmith-key";
const POLL_MILLISECONDS = 2000;

class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export const setKey = (key) => (key ? sessionStorage.setItem(KEY, key) : sessionStorage.removeItem(KEY));

/** Fetches a path, and throws unless the response is OK. Paths are relative, because a reverse proxy may put the server under one of its own. */
export async function request(path, signal, body) {
  const headers = { "X-Api-Key": sessionStorage.getItem(KEY) ?? "tml-local", "Content-Type": "application/json" };
  const init = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { headers, signal, ...init }).catch((error) => {
    throw signal?.aborted ? error : new RequestError("The server does not answer.", 0);
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  const message = reply.error?.message ?? reply.detail;
  throw new RequestError(typeof message === "string" ? message : `The server answered ${response.status}.`, response.status);
}

export const get = async (path, signal) => (await request(`dashboard/data/${path}`, signal)).json();

/** Returns a function that aborts the signal which it last returned, and returns a new one. `outer` aborts them all. */
export function abortingPrevious(outer) {
  let last = new AbortController();
  return () => {
    last.abort();
    last = new AbortController();
    return outer ? AbortSignal.any([outer, last.signal]) : last.signal;
  };
}

/** Shows a failure at the top of the page, or with null clears it. */
export const report = (error) => dispatchEvent(new CustomEvent("failure", { detail: error }));

/** Calls `refresh` until the signal is aborted, never twice at once, and not while the tab is hidden. */
export async function poll(signal, refresh) {
  for (let first = true; !signal.aborted; first = false) {
    try {
      if (first || !document.hidden) {
        await refresh();
        report(null);
      }
    } catch (error) {
      if (!signal.aborted) report(error);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}
