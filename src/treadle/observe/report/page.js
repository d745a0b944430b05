// The page reads without this. It adds search, shortcuts and the switch of theme.
const $ = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const root = document.documentElement;
const entries = all("#steps > .entries > .entry");
root.classList.add("js");

$("#theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.style.colorScheme = (root.style.colorScheme || system) === "dark" ? "light" : "dark";
};

$("#expand").onclick = ({ target }) => {
  const open = target.textContent === "Expand all";
  for (const entry of all("#steps .entry")) entry.open = open;
  target.textContent = open ? "Collapse all" : "Expand all";
};

function filter() {
  const words = $("#filter").value.trim().toLowerCase();
  const trouble = $("#trouble").checked;
  for (const entry of entries) {
    const fine = trouble && !entry.matches(".trouble, :has(.trouble)");
    entry.hidden = fine || (words !== "" && !entry.textContent.toLowerCase().includes(words));
  }
  const shown = entries.filter((entry) => !entry.hidden).length;
  $("#found").textContent = shown < entries.length ? `${shown} of ${entries.length} rows match.` : "";
}
$("#filter").oninput = $("#trouble").onchange = filter;

function reveal(id) {
  const target = document.getElementById(id);
  const entry = target?.closest(".entry");
  if (!entry) return false;
  if (target.closest("[hidden]")) {
    $("#filter").value = "";
    $("#trouble").checked = false;
    filter();
  }
  for (let each = entry; each; each = each.parentElement.closest(".entry")) each.open = true;
  entry.firstElementChild.focus({ preventScroll: true });
  (target.matches(".call") ? target : entry).scrollIntoView();
  return true;
}
// After the browser's own jump, and also when the address already names this step.
addEventListener("click", ({ target }) => {
  const link = target.closest("a");
  if (link) setTimeout(reveal, 0, link.getAttribute("href").slice(1));
});
addEventListener("load", () => reveal(location.hash.slice(1)));

addEventListener("keydown", (event) => {
  if (event.target.id === "filter" || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") {
    event.preventDefault();
    $("#filter").focus();
  } else if (event.key === "j" || event.key === "k") {
    const rows = all("#steps summary").filter(
      ({ parentElement: entry }) => !entry.closest("[hidden]") && !entry.parentElement.closest("details:not([open])"),
    );
    rows[Math.max(0, rows.indexOf(document.activeElement) + (event.key === "j" ? 1 : -1))]?.focus();
  }
});
