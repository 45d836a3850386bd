// A click on a heading sorts its table: quantities largest first, text from A, and the other way on a second click.
for (const button of document.querySelectorAll(".tosakit th button")) {
  button.onclick = () => {
    const heading = button.closest("th");
    const body = heading.closest("table").tBodies[0];
    const sorted = heading.getAttribute("aria-sort");
    const numeric = heading.classList.contains("number");
    const descending = sorted ? sorted === "ascending" : numeric;
    const cell = (row) => row.cells[heading.cellIndex];
    const value = (row) => Number(cell(row).dataset.value ?? -1);
    const order = numeric
      ? (a, b) => value(a) - value(b)
      : (a, b) => cell(a).textContent.localeCompare(cell(b).textContent, undefined, { numeric: true });

    for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    for (const row of [...body.rows].sort((a, b) => (descending ? order(b, a) : order(a, b)))) body.append(row);
  };
}
