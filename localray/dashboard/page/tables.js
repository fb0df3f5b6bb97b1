// Draws the tables of view.py. Whatever comes from the cluster enters the page as a text node.

// No red, which is for failures.
const PALETTE = ["#3b74d9", "#1f9078", "#8a5fd3", "#b87a14", "#2189ad", "#6b8e23", "#a8589f", "#66758a"];
const colours = new Map();

// Any other state is shown as a warning.
const MOODS = {
  good: /^(ALIVE|CREATED|RUNNING|HEALTHY)$/,
  over: /^(DEAD|REMOVED|ENDED|FINISHED|SUCCEEDED|STOPPED|TERMINATED|DELETED|INFO)$/,
  bad: /FAILED|ERROR|UNHEALTHY/,
};

export function colourOf(name) {
  if (!colours.has(name)) colours.set(name, PALETTE[colours.size % PALETTE.length]);
  return colours.get(name);
}

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const figure = (value) =>
  value.toLocaleString("en", Math.abs(value) < 1000 ? { maximumSignificantDigits: 4 } : {});

export function clockTime(seconds) {
  const date = new Date(seconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString("en-GB") : date.toLocaleString("en-GB");
}

// Replacing equal text would undo the reader's selection.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// The page listens for these, and knows where each kind of link leads.
export const follow = (link) => dispatchEvent(new CustomEvent(`follow-${link.type}`, { detail: link }));

function draw(cell) {
  if (Array.isArray(cell)) return element("div", {}, ...cell.map(draw));
  if (typeof cell === "number") return element("span", { className: cell ? "" : "zero" }, figure(cell));
  if (typeof cell === "string") return cell;
  if (cell.type === "folded") {
    return element("details", {}, element("summary", {}, cell.text), element("pre", {}, cell.more));
  }
  if (cell.type === "moment") return clockTime(cell.seconds);
  if (cell.type === "filter" || cell.type === "log") {
    return element("button", { className: "link", onclick: () => follow(cell) }, cell.text);
  }
  const made = element("div", { className: cell.type }, cell.text);
  if (cell.type === "meter") made.style.setProperty("--filled", `${cell.fraction * 100}%`);
  if (cell.type === "task") made.style.setProperty("--colour", colourOf(cell.text));
  if (cell.type === "state") {
    made.dataset.state = cell.text;
    made.classList.add(...Object.keys(MOODS).filter((mood) => MOODS[mood].test(cell.text)));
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

// The folded table below a row, which stays open or shut as the reader leaves it.
function partsRow(isOpen) {
  const details = element("details", { open: isOpen }, element("summary"));
  const row = element("tr", { className: "parts" }, element("td", {}, details));
  const table = new Table(details);
  row.show = ({ text, rows }, columns) => {
    row.firstChild.colSpan = columns;
    setText(details.firstChild, text);
    table.show(rows);
  };
  return row;
}

export class Table {
  #rows = new Map();

  constructor(parent) {
    const table = element("table");
    this.head = table.createTHead().insertRow();
    this.body = table.createTBody();
    parent.append(element("div", { className: "table" }, table));
  }

  show(rows) {
    const all = Object.values(rows);
    const hasContent = (heading) => all.some((row) => row[heading].length !== 0);
    const headings = Object.keys(all[0] ?? {}).filter((heading) => heading !== "Parts" && hasContent(heading));
    const isNumber = (heading) => all.some((row) => typeof row[heading] === "number");
    const numeric = headings.map(isNumber);
    this.body.closest("div").hidden = !all.length;
    fill(this.head, headings.map((heading, index) => [heading, numeric[index]]), "th");

    const wanted = new Map();
    for (const [key, cells] of Object.entries(rows)) {
      const row = this.#rows.get(key) ?? element("tr");
      fill(row, headings.map((heading, index) => [cells[heading], numeric[index]]), "td");
      wanted.set(key, row);
      if (!cells.Parts) continue;
      const parts = this.#rows.get(`parts ${key}`) ?? partsRow(cells.Parts.is_open);
      parts.show(cells.Parts, headings.length);
      wanted.set(`parts ${key}`, parts);
    }
    for (const [key, row] of this.#rows) if (!wanted.has(key)) row.remove();
    this.#rows = wanted;
    [...wanted.values()].forEach((row, index) => {
      if (this.body.rows[index] !== row) this.body.insertBefore(row, this.body.rows[index] ?? null);
    });
  }
}
