"use strict";
for (const view of document.querySelectorAll(".view:has(input)")) {
  const { frames, slices } = JSON.parse(view.querySelector("script").textContent);
  const slider = view.querySelector("input");
  slider.addEventListener("input", () => {
    for (const image of view.querySelectorAll("img")) image.src = frames[slider.value][image.dataset.layer];
    view.querySelector("output").textContent = slices[slider.value];
  });
}
const names = new Intl.Collator(undefined, { numeric: true });
for (const head of document.querySelectorAll("th:has(button)")) {
  head.addEventListener("click", () => {
    const body = head.closest("table").tBodies[0];
    const sign = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of head.parentNode.cells) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const rows = [...body.rows].map((row) => [row.cells[head.cellIndex].textContent, row]);
    rows.sort(([a], [b]) => {
      if ("text" in head.dataset) return sign * names.compare(a, b);
      const [x, y] = [parseFloat(a), parseFloat(b)];
      return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y); // a case with no score stays last
    });
    for (const [, row] of rows) body.append(row);
  });
}
