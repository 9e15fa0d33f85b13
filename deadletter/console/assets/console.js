"use strict";

// The server makes every page. This script keeps a page up to date, and adds
// selection, the theme switch and keyboard shortcuts.

const all = (selector) => [...document.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const root = document.documentElement;

root.dataset.theme = localStorage.getItem("settle-theme") ?? "";

function switchTheme() {
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : systemIsDark;
  root.dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("settle-theme", root.dataset.theme);
}

// served holds each live region as the server last sent it.
const served = new Map();

function update(page) {
  for (const fresh of page.querySelectorAll("[data-live]")) {
    const region = byId(fresh.id);
    if (!region || served.get(fresh.id) === fresh.innerHTML) continue;
    served.set(fresh.id, fresh.innerHTML);
    const focused = region.contains(document.activeElement) && document.activeElement.id;
    const checked = [...region.querySelectorAll(":checked")].map((box) => box.id);
    region.replaceChildren(...fresh.childNodes);
    for (const box of checked.map(byId)) if (box) box.checked = true;
    if (focused) byId(focused)?.focus({ preventScroll: true });
  }
  showSelection();
}

async function poll() {
  let delay = Number(document.body.dataset.poll);
  while (delay) {
    await new Promise((resolve) => setTimeout(resolve, delay));
    if (document.hidden) continue;
    try {
      const response = await fetch(location.href);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!page.body.dataset.poll) throw new Error("a proxy answered");
      if (!response.ok) return byId("main").replaceWith(page.getElementById("main"));
      update(page);
      delay = Number(page.body.dataset.poll);
      byId("offline").hidden = true;
    } catch {
      byId("offline").hidden = false;
    }
  }
}

const boxes = () => all("input[type=checkbox][name=ref]:enabled");

function showSelection() {
  if (!byId("selected")) return;
  const count = boxes().filter((box) => box.checked).length;
  byId("selected").value = count ? `${count} selected` : "";
  byId("select-all").checked = count > 0 && count === boxes().length;
  byId("select-all").indeterminate = count > 0 && count < boxes().length;
  for (const button of all("[data-needs-selection]")) button.disabled = !count;
}

function move(step) {
  const rows = all("a.row");
  const current = document.activeElement.closest("tr")?.querySelector("a.row");
  rows[Math.max(rows.indexOf(current) + step, 0)]?.focus();
}

const shortcuts = new Map([
  ["j", () => move(1)],
  ["k", () => move(-1)],
  ["x", () => document.activeElement.closest("tr")?.querySelector("input[type=checkbox]")?.click()],
  ["/", () => byId("search")?.focus()],
  ["u", () => all(".crumbs a").at(-1)?.click()],
]);

document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type=checkbox])");
  if (typing || event.ctrlKey || event.metaKey || event.altKey || !shortcuts.has(event.key)) return;
  event.preventDefault();
  shortcuts.get(event.key)();
});

document.addEventListener("change", ({ target }) => {
  if (target.id === "select-all") for (const box of boxes()) box.checked = target.checked;
  showSelection();
});

document.addEventListener("DOMContentLoaded", () => {
  for (const region of all("[data-live]")) served.set(region.id, region.innerHTML);
  byId("theme").addEventListener("click", switchTheme);
  poll();
});

// After Back, the browser ticks boxes again without an event.
addEventListener("pageshow", showSelection);
