// The table of what is alive at an instant. Its rows open level by level, largest first.
/* exported HolderTable, BY_CATEGORY, BY_HOLDER */

const HEADINGS = ["Holder", "Size", "Share", "Tensors", "Module", "Operation"];
const MORE_ROWS = 100; // that a click on the rest adds

const sumOf = (rows, column) => rows.reduce((sum, row) => sum + row[column], 0);

// A level groups a summary's rows by a key, and describes each group.
const BY_CATEGORY = { keyOf: (row) => row.holder.category, describe: (category) => category };
const BY_HOLDER = {
  keyOf: (row) => row.holder,
  describe: ({ line, module, op, path }) => ({
    name: line || module || "no line recorded",
    title: path,
    details: [line && module, op],
  }),
};

class HolderTable {
  // An open row has `listed` rows under it. A level's `onToggle` hears when one of its rows opens or closes.
  constructor(parent, levels, listed) {
    this.table = add(addScroller(parent), "table", "labkit-table");
    this.levels = levels;
    this.listed = listed;
    this.clear();
  }

  clear() {
    this.table.replaceChildren();
    this.opened = new Map(); // what the reader has opened or closed, by key
    this.limits = new Map(); // how many rows the reader has asked for, by the key of the row above them
  }

  // List those of `rows` that are alive. The largest `openCategories` start open.
  show(summary, instant, rows = summary.rows, openCategories = Infinity) {
    this.alive = rows.filter(({ first, stop }) => first <= instant && instant < stop);
    this.total = summary.total[instant] || 1;
    this.openCategories = openCategories;
    this.draw();
  }

  draw() {
    this.table.replaceChildren();
    const headings = this.table.insertRow();
    for (const heading of HEADINGS) add(headings, "th", "", heading);
    this.addGroups(this.alive, 0);
    if (!this.alive.length) add(this.table.insertRow(), "td", "", "Nothing to list.");
  }

  addGroups(rows, depth, parentKey) {
    const { keyOf, describe, onToggle } = this.levels[depth];
    const groups = Array.from(Map.groupBy(rows, keyOf), ([key, rows]) => ({ key, rows, bytes: sumOf(rows, "bytes") }));
    groups.sort((a, b) => b.bytes - a.bytes);
    const limit = depth ? (this.limits.get(parentKey) ?? this.listed) : Infinity;
    groups.slice(0, limit).forEach(({ key, rows }, place) => {
      const { name, color, title = "", details } = describe(key, rows);
      const cell = this.addRow(rows, depth, details);
      cell.title = title;
      if (depth + 1 === this.levels.length) return addSwatch(cell, name, color);
      const isOpen = this.opened.get(key) ?? (!depth && place < this.openCategories);
      const button = this.addButton(cell, () => {
        this.opened.set(key, !isOpen);
        onToggle?.(key, !isOpen);
      });
      button.ariaExpanded = isOpen;
      addSwatch(button, name, color);
      if (isOpen) this.addGroups(rows, depth + 1, key);
    });
    const rest = groups.slice(limit);
    if (rest.length) {
      const cell = this.addRow(rest.flatMap((group) => group.rows), depth);
      const button = this.addButton(cell, () => this.limits.set(parentKey, limit + MORE_ROWS));
      button.append(`the other ${formatCount(rest.length)}`);
    }
  }

  // Add the totals of some rows. Gives the cell for their name.
  addRow(rows, depth, details = ["", ""]) {
    const row = this.table.insertRow();
    const bytes = sumOf(rows, "bytes");
    const share = `${Math.round((100 * bytes) / this.total)}%`;
    row.className = `depth${depth}`;
    const name = add(row, "td");
    add(row, "td", "labkit-amount", formatBytes(bytes));
    add(row, "td", "labkit-amount", share).style.setProperty("--share", share);
    add(row, "td", "labkit-amount", formatCount(sumOf(rows, "count")));
    for (const detail of details) add(row, "td", "", detail);
    return name;
  }

  // A button that changes what is listed, and keeps the keyboard's focus when the table is drawn again.
  addButton(cell, change) {
    const button = add(cell, "button");
    button.onclick = () => {
      const { rowIndex } = cell.parentElement;
      change();
      this.draw();
      this.table.rows[rowIndex].querySelector("button")?.focus();
    };
    return button;
  }
}
