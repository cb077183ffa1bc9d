// Light or dark: the system's choice, until the button overrules it.

const KEY = "tinsmith-theme";
const system = matchMedia("(prefers-color-scheme: dark)");

export function setUpTheme(button) {
  const isDark = () => (localStorage.getItem(KEY) ?? (system.matches ? "dark" : "light")) === "dark";
  const apply = () => {
    document.documentElement.style.colorScheme = isDark() ? "dark" : "light";
    button.textContent = isDark() ? "Light theme" : "Dark theme";
    dispatchEvent(new Event("themechange"));
  };
  button.onclick = () => {
    if (isDark() !== system.matches) localStorage.removeItem(KEY);
    else localStorage.setItem(KEY, isDark() ? "light" : "dark");
    apply();
  };
  system.onchange = apply;
  apply();
}

/** A colour of the style sheet's, as a canvas takes it. */
export function colour(name, opacity = 1) {
  const probe = document.head;
  probe.style.color = `var(${name})`;
  return getComputedStyle(probe).color.replace(")", `, ${opacity})`);
}
