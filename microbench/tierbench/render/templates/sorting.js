// Sorts any table by a column: figures by value across units, names in natural order, unknowns last.
(() => {
  const PREFIXES = { n: 1e-9, u: 1e-6, m: 1e-3, k: 1e3, M: 1e6, G: 1e9, T: 1e12, Ki: 2 ** 10, Mi: 2 ** 20, Gi: 2 ** 30 };
  const FIGURE = /^([<>~\u2264\u2265$ ]*)([-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?)(?: (Ki|Mi|Gi|[numkMGT])(?=(?:s|J|W|B|Hz|OP)?\b))?/;
  const UNKNOWN = ["", "-", "?", "unknown"];
  const names = new Intl.Collator("en", { numeric: true });

  // Figures come first, then words, then unknowns, whichever way a column is sorted.
  function keyOf(cell) {
    const text = (cell.querySelector("summary") ?? cell).textContent.trim();
    const figure = cell.classList.contains("number") && FIGURE.exec(text);
    if (!figure) return { rank: UNKNOWN.includes(text) ? 2 : 1, value: 0, text };
    const value = Number(figure[2].replaceAll(",", "")) * (PREFIXES[figure[3]] ?? 1);
    return { rank: 0, value: figure[1].includes("<") ? value * (1 - 1e-9) : value, text: "" };
  }

  for (const table of document.querySelectorAll("table")) {
    const body = table.tBodies[0];
    if (!table.tHead || !body || body.rows.length < 2) continue;
    const rows = [...body.rows], headings = [...table.tHead.rows[0].cells];
    headings.forEach((heading, column) => {
      const button = document.createElement("button");
      button.append(...heading.childNodes);
      heading.append(button);
      button.addEventListener("click", () => {
        // The third press brings back the page's own order.
        const order = { ascending: "descending", descending: null, null: "ascending" }[heading.getAttribute("aria-sort")];
        const sign = order === "ascending" ? 1 : -1;
        const keyed = rows.map((row) => ({ row, ...keyOf(row.cells[column]) }));
        headings.forEach((each) => each.removeAttribute("aria-sort"));
        if (order) {
          heading.setAttribute("aria-sort", order);
          keyed.sort((a, b) => a.rank - b.rank || sign * (a.value - b.value || names.compare(a.text, b.text)));
        }
        body.replaceChildren(...keyed.map(({ row }) => row));
      });
    });
  }
})();
