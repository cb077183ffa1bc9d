// Starts the page: finds out what the server offers, asks for a key if it must, and shows the view that the URL names.

import { get, hasKey, abortingPrevious, report, setKey } from "./api.js";
import { empty, field, fill, h, problem } from "./dom.js";
import { readState, link } from "./url_state.js";
import { showRuns } from "./runs.js";
import { showServer } from "./server.js";
import { setUpTheme } from "./theme.js";
import { showTrajectories } from "./trajectories.js";

const VIEWS = { runs: ["Runs", showRuns], trajectories: ["Trajectories", showTrajectories], server: ["Server", showServer] };
const [main, views, user, failure, theme] = ["main", "views", "user", "failure", "theme"].map((id) =>
  document.getElementById(id),
);
const visited = {}; // each view's last link
const endView = abortingPrevious();
let about = null; // kept, so that a view which opens while the server is down is there to poll when it is back

async function show() {
  if (location.hash.startsWith("#key=")) {
    useKey(location.hash.slice("#key=".length));
    history.replaceState(null, "", location.pathname);
  }
  const signal = endView();
  about ??= await get("about", signal);
  const { view: asked, ...state } = readState();
  const view = about.views.includes(asked) ? asked : about.views[0];
  const tab = (name) => ({ href: (name !== view && visited[name]) || link(name), "aria-current": name === view && "page" });
  const hadFocus = views.contains(document.activeElement);
  fill(views, about.views.map((name) => h("a", tab(name), VIEWS[name][0])));
  if (hadFocus) views.querySelector("[aria-current=page]").focus();
  fill(user, about.user, hasKey() && h("button", { onclick: () => signIn(null) }, "Sign out"));
  document.title = `${VIEWS[view][0]} · Tinsmith`;
  const selected = new URLSearchParams(visited.runs?.split("?")[1]).get("show")?.split(",") ?? [];
  VIEWS[view][1](main, { about, state, selected, signal });
}

function useKey(key) {
  setKey(key);
  about = null;
}

function signIn(key) {
  useKey(key);
  show();
}

function askForKey() {
  const input = h("input", { type: "password", autocomplete: "current-password", required: true, pattern: "\\s*[!-~]+\\s*", placeholder: "tml-…" });
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(input.value.trim());
  };
  endView();
  fill(views);
  fill(user);
  fill(
    main,
    h(
      "form.card.sign-in",
      { onsubmit },
      h("h2", {}, "This server needs a key"),
      hasKey() && problem("That key is not this server's, or has been revoked."),
      field("Key", input),
      h("p.muted", {}, "It is kept until this tab closes."),
      h("button.primary", {}, "Sign in"),
    ),
  );
  useKey(null);
  input.focus();
}

addEventListener("failure", ({ detail: error }) => {
  if (error?.name === "AbortError") return;
  failure.hidden = !error || error.status === 401;
  failure.textContent = error?.message ?? "";
  if (error?.status === 401) askForKey();
  else if (error && !views.children.length) fill(main, empty("The dashboard cannot start", "Reload to try again."));
});
addEventListener("unhandledrejection", (event) => {
  if (event.reason?.status !== undefined || event.reason?.name === "AbortError") event.preventDefault();
  report(event.reason);
});
addEventListener("hashchange", ({ oldURL }) => {
  const { hash } = new URL(oldURL);
  visited[hash.slice(1).split("?")[0]] = hash;
  show();
});
setUpTheme(theme);
show();
