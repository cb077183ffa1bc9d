// The view and what it shows, kept in the URL's fragment so that it can be reloaded and shared.

export function current() {
  const [view, query] = location.hash.slice(1).split("?");
  return { view, ...Object.fromEntries(new URLSearchParams(query)) };
}

export const link = (view, state = {}) => `#${view}?${new URLSearchParams(state)}`.replace(/\?$/, "");

export const remember = (view, state) => history.replaceState(null, "", link(view, state));
