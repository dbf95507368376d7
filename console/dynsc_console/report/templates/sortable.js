// Sorts each <table class="sortable"> by the column whose heading is clicked.
// A cell's key is its data-value if it has one, and otherwise its text. Empty keys sort last.

for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.rows[0].cells], body = table.tBodies[0];
  const collator = new Intl.Collator(undefined, { numeric: true });

  const sortRows = (heading) => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const entries = [...body.rows].map((row) => {
      const cell = row.cells[heading.cellIndex];
      return { row, key: cell.dataset.value ?? cell.textContent.trim() };
    });
    entries.sort(({ key: first }, { key: second }) => {
      if (!first || !second) return !first - !second;
      return sign * (Number.isNaN(first - second) ? collator.compare(first, second) : first - second);
    });
    body.append(...entries.map(({ row }) => row));
  };

  for (const heading of headings) {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    heading.addEventListener("click", () => sortRows(heading));
  }
}
