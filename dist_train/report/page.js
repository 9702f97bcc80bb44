// The class table. Only one page of rows is ever in the document, and text goes in as text nodes.
"use strict";
const PAGE = 25;
const byId = (id) => document.getElementById(id);
const { columns, sorted } = JSON.parse(byId("class-data").textContent);
const everyRow = columns[0].values.map((_, row) => row);
const texts = columns.filter((column) => column.kind === "text");
const searchable = everyRow.map((row) => texts.map((column) => column.values[row]).join("\n").toLowerCase());
const collator = new Intl.Collator(undefined, { numeric: true });
const formats = {
  text: String,
  count: (n) => n.toLocaleString("en"),
  percent: (n) => n.toFixed(1),
  score: (n) => n.toFixed(3),
  curve: drawCurve,
};
const view = { column: columns[sorted], direction: -1, start: 0, rows: [] };

// Precisions in percent, at recalls of 10% to 100%.
function drawCurve(precisions) {
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  line.setAttribute("points", precisions.map((value, at) => `${10 * at},${27 - 0.26 * value}`).join(" "));
  svg.setAttribute("role", "img");
  svg.setAttribute("aria-label", `Precision at each tenth of recall: ${precisions.join(", ")}`);
  svg.append(line);
  return svg;
}

function select() {
  const wanted = byId("filter").value.toLowerCase();
  const { values, kind } = view.column;
  const size = (value) => [value].flat().reduce((sum, part) => sum + part, 0);
  const compare = kind === "text" ? collator.compare : (a, b) => size(a) - size(b);
  // Classes without a value come last in either direction.
  const order = (a, b) => (a === null) - (b === null) || view.direction * compare(a, b);
  view.rows = everyRow.filter((row) => searchable[row].includes(wanted));
  view.rows.sort((a, b) => order(values[a], values[b]));
  for (const { heading } of columns) heading.removeAttribute("aria-sort");
  view.column.heading.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
  show(0);
}

function show(start) {
  view.start = start;
  const page = view.rows.slice(start, start + PAGE);
  const body = document.querySelector("#classes tbody");
  body.replaceChildren();
  for (const row of page) {
    const line = body.insertRow();
    for (const { values, kind } of columns) {
      const cell = line.insertCell();
      cell.className = kind;
      cell.append(values[row] === null ? "–" : formats[kind](values[row]));
      if (kind === "text") cell.title = values[row] ?? "";
      if (kind === "percent") cell.style.setProperty("--share", `${values[row] ?? 0}%`);
    }
  }
  const [first, last, total] = [start + 1, start + page.length, view.rows.length].map(formats.count);
  byId("shown").textContent = page.length ? `${first} to ${last} of ${total}` : "No such class";
  byId("previous").disabled = start === 0;
  byId("next").disabled = start + PAGE >= view.rows.length;
}

for (const column of columns) {
  column.heading = document.querySelector("#classes thead tr").appendChild(document.createElement("th"));
  column.heading.className = column.kind;
  const button = column.heading.appendChild(document.createElement("button"));
  button.textContent = column.title;
  button.onclick = () => {
    const usual = column.kind === "text" ? 1 : -1;
    view.direction = view.column === column ? -view.direction : usual;
    view.column = column;
    select();
  };
}
byId("filter").oninput = select;
byId("previous").onclick = () => show(view.start - PAGE);
byId("next").onclick = () => show(view.start + PAGE);
select();
