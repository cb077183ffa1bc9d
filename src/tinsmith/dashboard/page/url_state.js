// The view and what it shows, kept in the URL's fragment so that it can be reloaded and shared.

let shownHash = null; // the fragment of the view that is on the page

/** Reads the fragment, for the view that is about to be shown. */
export function readState() {
  shownHash = location.hash;
  const [view, query] = shownHash.slice(1).split("?");
  return { view, ...Object.fromEntries(new URLSearchParams(query)) };
}

export const link = (view, state = {}) => `#${view}?${new URLSearchParams(state)}`.replace(/\?$/, "");

/** The URL changes before `hashchange` ends the old view, which must not write over it in between. */
export function saveState(view, state) {
  if (location.hash !== shownHash) return;
  history.replaceState(null, "", link(view, state));
  shownHash = location.hash;
}
