// Mends what the theme and MyST-NB leave wrong for a screen reader. Every page runs it.

// These labels would replace the words on the control, by which someone who speaks to the browser names it.
for (const control of document.querySelectorAll("summary, .search-button-field")) control.removeAttribute("aria-label");
Object.assign(document.querySelector(".sidebar-primary-items__start") ?? {}, { role: "navigation", ariaLabel: "Site" });
for (const heading of document.querySelectorAll("th")) if (!heading.textContent.trim()) heading.role = "cell";

// On a phone the cheat sheet's rows become cards, in which each cell shows its own heading.
for (const cell of document.querySelectorAll("#cheat-sheet td")) {
  cell.dataset.heading = cell.closest("table").rows[0].cells[cell.cellIndex].textContent;
}
