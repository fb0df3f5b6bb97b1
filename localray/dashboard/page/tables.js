// Draws the tables of view.py. Whatever comes from the cluster enters the page as a text node.

// No red, which is for failures.
const PALETTE = ["#3b74d9", "#1f9078", "#8a5fd3", "#b87a14", "#2189ad", "#6b8e23", "#a8589f", "#66758a"];
const colours = new Map();

export function colourOf(name) {
  if (!colours.has(name)) colours.set(name, PALETTE[colours.size % PALETTE.length]);
  return colours.get(name);
}

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const figure = (value) => value.toLocaleString("en");

// Replacing equal text would undo the reader's selection.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function draw(cell) {
  if (Array.isArray(cell)) return element("div", {}, ...cell.map(draw));
  if (typeof cell === "number") return element("span", { className: cell ? "" : "zero" }, figure(cell));
  if (typeof cell === "string") return cell;
  if (cell.type === "folded") {
    return element("details", {}, element("summary", {}, cell.text), element("pre", {}, cell.more));
  }
  const made = element("div", { className: cell.type }, cell.text);
  if (cell.type === "meter") made.style.setProperty("--filled", `${cell.fraction * 100}%`);
  if (cell.type === "task") made.style.setProperty("--colour", colourOf(cell.text));
  if (cell.type === "state") {
    made.dataset.state = cell.text;
    made.textContent = cell.text.toLowerCase().replaceAll("_", " ");
  }
  return made;
}

// Only what has changed is touched, so an open traceback stays open, and where it was scrolled to.
function fill(row, cells, tag) {
  while (row.cells.length > cells.length) row.lastChild.remove();
  cells.forEach(([cell, isNumber], index) => {
    const box = row.cells[index] ?? row.appendChild(element(tag));
    const source = JSON.stringify(cell);
    box.classList.toggle("number", isNumber);
    if (box.source === source) return;
    const wasOpen = box.querySelector("details")?.open;
    box.source = source;
    box.replaceChildren(draw(cell));
    if (wasOpen) box.querySelector("details")?.setAttribute("open", "");
  });
}

export class Table {
  #rows = new Map();

  constructor(section) {
    const table = element("table");
    this.head = table.createTHead().insertRow();
    this.body = table.createTBody();
    section.append(element("div", { className: "table" }, table));
  }

  show(rows) {
    const all = Object.values(rows);
    const hasContent = (heading) => all.some((row) => row[heading].length !== 0);
    const headings = Object.keys(all[0] ?? {}).filter(hasContent);
    const isNumber = (heading) => typeof all[0][heading] === "number";
    this.body.closest("div").hidden = !all.length;
    fill(this.head, headings.map((heading) => [heading, isNumber(heading)]), "th");

    for (const [key, row] of this.#rows) {
      if (key in rows) continue;
      row.remove();
      this.#rows.delete(key);
    }
    Object.entries(rows).forEach(([key, cells], index) => {
      if (!this.#rows.has(key)) this.#rows.set(key, element("tr"));
      const row = this.#rows.get(key);
      fill(row, headings.map((heading) => [cells[heading], isNumber(heading)]), "td");
      if (this.body.rows[index] !== row) this.body.insertBefore(row, this.body.rows[index] ?? null);
    });
  }
}
