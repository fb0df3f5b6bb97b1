// Keeps each part of the page up to date, while it is being looked at.

import { Table, element, figure, setText } from "./tables.js";
import { Timeline } from "./timeline.js";

const INTERVAL = 1000;
const MOST_ROWS = 500;

const $ = (selector) => document.querySelector(selector);
const limits = {}; // By section, once the reader has asked for more rows.
const troubles = new Map();
let isPaused = false;

// Asks for one view again and again. A slow answer earns the server a longer rest.
class Feed {
  #timer;
  #isAsking = false;
  #isOutdated = false;

  constructor(view, show, parameters = () => ({})) {
    Object.assign(this, { view, show, parameters });
  }

  async refresh() {
    clearTimeout(this.#timer);
    this.#isOutdated = this.#isAsking;
    if (this.#isAsking) return;
    const started = performance.now();
    this.#isAsking = true;
    const answer = await this.#ask();
    this.#isAsking = false;
    showStatus();
    if (this.#isOutdated) return this.refresh();
    const rest = Math.max(INTERVAL, 2 * (performance.now() - started));
    this.#timer = setTimeout(() => isPaused || document.hidden || this.refresh(), rest);
    if (answer) this.show(answer);
  }

  async #ask() {
    const query = new URLSearchParams({ filter: $("#filter").value, ...limits, ...this.parameters() });
    try {
      const response = await fetch(`${this.view}?${query}`);
      troubles.delete(this);
      if (response.ok) return await response.json();
      troubles.set(this, await response.text());
    } catch {
      troubles.set(this, "Disconnected. This is the last state that was seen.");
    }
  }
}

function showStatus() {
  const [trouble] = troubles.values();
  setText($("#status"), trouble ?? (isPaused ? "Paused" : "Live"));
  $("#status").className = trouble ? "trouble" : isPaused ? "paused" : "";
}

function showFooter(id, shown, total) {
  const section = $(`#${id}`);
  const footer =
    section.querySelector("footer") ??
    section.appendChild(element("footer", {}, element("span"), element("button", {}, "Show more")));
  const [note, more] = footer.children;
  const empty = $("#filter").value ? "Nothing matches the filter." : section.dataset.empty;
  const advice = shown < MOST_ROWS ? "" : ". Filter to see the others.";
  setText(note, total ? `${figure(shown)} of ${figure(total)}${advice}` : empty);
  footer.hidden = total > 0 && shown === total;
  more.hidden = shown >= Math.min(total, MOST_ROWS);
  more.onclick = () => {
    limits[id] = Math.min(shown * 5, MOST_ROWS);
    refreshAll();
  };
}

const tables = {};

function showTables(answer) {
  for (const [id, { rows, total }] of Object.entries(answer)) {
    (tables[id] ??= new Table($(`#${id}`))).show(rows);
    showFooter(id, Object.keys(rows).length, total);
  }
}

function showWork({ address, totals, history, tables }) {
  document.title = `localray at ${address}`;
  setText($("#address"), address);
  setText($("#history"), history);
  for (const [name, total] of Object.entries(totals)) {
    const box = $(`[data-total="${name}"]`);
    setText(box, figure(total));
    box.classList.toggle("some", total !== 0);
  }
  showTables(tables);
}

function showTimeline(answer) {
  timeline.show(answer);
  showFooter("timeline", answer.rows.length, answer.total);
}

function showLog({ choices, chosen, text }) {
  const [menu, pane] = [$("#logs select"), $("#logs pre")];
  const source = JSON.stringify(choices);
  if (menu.source !== source) {
    menu.source = source;
    menu.replaceChildren(...Object.entries(choices).map(([value, label]) => new Option(label, value)));
    menu.value = chosen;
  }
  const wasAtEnd = pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 4;
  menu.hidden = !chosen;
  pane.hidden = !text;
  if (wasAtEnd || pane.query !== chosen + $("#filter").value) { // Or else it is being read.
    pane.query = chosen + $("#filter").value;
    setText(pane, text);
    pane.scrollTop = pane.scrollHeight;
  }
  showFooter("logs", text.length, text.length);
}

const timeline = new Timeline($("#timeline"), () => feeds.timeline.refresh());
const feeds = {
  nodes: new Feed("nodes", showTables),
  work: new Feed("work", showWork),
  timeline: new Feed("timeline", showTimeline, () => timeline.parameters),
  logs: new Feed("logs", showLog, () => ({ log: $("#logs select").value })),
};

function refreshAll() {
  for (const feed of Object.values(feeds)) feed.refresh();
}

$("#filter").oninput = refreshAll;
$("#logs select").onchange = () => feeds.logs.refresh();
$("#pause").onclick = () => {
  isPaused = !isPaused;
  $("#pause").setAttribute("aria-pressed", isPaused);
  showStatus();
  if (!isPaused) refreshAll();
};
document.onvisibilitychange = () => isPaused || document.hidden || refreshAll();
refreshAll();
