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
    const rows = [...body.rows].map((row) => [row.cells[head.cellIndex].textContent, row]);
    const isText = head.cellIndex === 0 || rows.some(([text]) => text !== "-" && isNaN(parseFloat(text)));
    const sorted = (sign) => [...rows].sort(([a], [b]) => {
      if (isText) return sign * names.compare(a, b);
      const [x, y] = [parseFloat(a), parseFloat(b)];
      return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y); // a case with no score stays last
    });
    const sign = sorted(1).every((row, index) => row === rows[index]) ? -1 : 1;
    for (const other of head.parentNode.cells) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    for (const [, row] of sorted(sign)) body.append(row);
  });
}
