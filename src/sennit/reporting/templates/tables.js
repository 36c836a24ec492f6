// Filters the rows of a table, and saves those that are left as CSV.
const FORMULA = /^\s*[=+\-@]/;
const NUMBER = /^[-+]?[\d,]*\.?\d+([eE][-+]?\d+)?$/;

function csvCell(text) {
  const guarded = FORMULA.test(text) && !NUMBER.test(text) ? `'${text}` : text;
  return `"${guarded.replaceAll('"', '""')}"`;
}

for (const box of document.querySelectorAll(".filtered")) {
  const table = box.querySelector("table");
  const rows = [...table.tBodies[0].rows];
  const texts = (row) => [...row.cells].map((cell) => cell.textContent);

  function filter() {
    const wanted = box.querySelector("input").value.toLowerCase();
    const chosen = [...box.querySelectorAll("select")].filter((select) => select.selectedIndex > 0);
    for (const row of rows) {
      const cells = texts(row);
      const hasText = cells.some((cell) => cell.toLowerCase().includes(wanted));
      row.hidden = !(hasText && chosen.every((select) => cells[select.dataset.column] === select.value));
    }
    box.querySelector("output").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  }

  function save() {
    const lines = [...table.rows].filter((row) => !row.hidden).map((row) => `${texts(row).map(csvCell).join(",")}\r\n`);
    const link = document.createElement("a");
    // Without the byte order mark, Excel does not read the file as UTF-8.
    link.href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
    link.download = `${box.dataset.name}.csv`;
    link.click();
  }

  box.addEventListener("input", filter);
  box.querySelector("button").addEventListener("click", save);
  box.querySelector(".controls").hidden = false;
  filter();
}
