// Keyboard navigation in a job's grid, with a roving tabindex: the whole grid is one stop for Tab, and the arrow keys
// move within it.
"use strict";

const ROW_STEPS = { ArrowUp: -1, ArrowDown: 1, PageUp: -16, PageDown: 16 };

function makeTabStop(cell) {
  document.querySelector('.grid a[tabindex="0"]')?.setAttribute("tabindex", "-1");
  cell?.setAttribute("tabindex", "0");
}

function ensureTabStop() {
  if (!document.querySelector('.grid a[tabindex="0"]')) makeTabStop(document.querySelector(".grid a"));
}

function neighbour(cell, key) {
  const cells = [...document.querySelectorAll(".grid a")];
  const at = cells.indexOf(cell);
  if (!(key in ROW_STEPS)) return { ArrowLeft: cells[at - 1], ArrowRight: cells[at + 1], Home: cells[0], End: cells.at(-1) }[key];
  const rows = [...document.querySelectorAll(".grid tbody tr")];
  const row = rows[Math.min(Math.max(rows.indexOf(cell.closest("tr")) + ROW_STEPS[key], 0), rows.length - 1)];
  return row.cells[cell.parentElement.cellIndex]?.firstElementChild ?? row.querySelector("a");
}

document.addEventListener("keydown", (event) => {
  const isPlain = !(event.altKey || event.ctrlKey || event.metaKey);
  const cell = isPlain && event.target.matches(".grid a") && neighbour(event.target, event.key);
  if (cell) {
    event.preventDefault();
    cell.focus();
  }
});
document.addEventListener("focusin", ({ target }) => target.matches(".grid a") && makeTabStop(target));
document.addEventListener("updated", ensureTabStop);
ensureTabStop();
