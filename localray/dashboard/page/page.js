// Keeps each part of the page up to date, while it is being looked at.

import { Logs } from "./logs.js";
import { Table, clockTime, element, figure, setText } from "./tables.js";
import { Timeline } from "./timeline.js";

const INTERVAL = 1000;
const PATIENCE = 8000; // For any answer, before the page is taken to be out of date.
const MOST_ROWS = 500;

const $ = (selector) => document.querySelector(selector);
const limits = {}; // By section, once the reader has asked for more rows.
const troubles = new Map();
let isPaused = false;
let lastContact = null;

// Asks for one view again and again. A slow answer earns the server a longer rest.
class Feed {
  #timer;
  askedAt = null; // While it waits for an answer.
  isCutOff = false;
  #isOutdated = false;

  constructor(view, show, parameters = () => ({})) {
    Object.assign(this, { view, show, parameters });
  }

  async refresh() {
    clearTimeout(this.#timer);
    this.#isOutdated = this.askedAt !== null;
    if (this.#isOutdated) return;
    const started = (this.askedAt = Date.now());
    const answer = await this.#ask();
    this.askedAt = null;
    showStatus();
    if (this.#isOutdated) return this.refresh();
    const rest = Math.max(INTERVAL, 2 * (Date.now() - started));
    this.#timer = setTimeout(() => isPaused || document.hidden || this.refresh(), rest);
    if (answer) this.show(answer);
  }

  async #ask() {
    const query = new URLSearchParams({ filter: $("#filter").value, ...limits, ...this.parameters() });
    try {
      const response = await fetch(`${this.view}?${query}`);
      const answer = await (response.ok ? response.json() : response.text());
      this.isCutOff = response.status === 503;
      if (!response.ok) return void troubles.set(this, answer);
      troubles.delete(this);
      lastContact = Date.now();
      return answer;
    } catch {
      this.isCutOff = true;
      troubles.set(this, "Disconnected.");
    }
  }
}

function showStatus() {
  const longAgo = Date.now() - PATIENCE;
  const isOverdue = (feed) => feed.askedAt !== null && feed.askedAt < longAgo;
  const isSilent = lastContact < longAgo && Object.values(feeds).some(isOverdue);
  const isStale = isSilent || feeds.nodes.isCutOff;
  const [anyTrouble] = troubles.values();
  let [text, mood] = ["Live", ""];
  if (isStale) {
    const when = lastContact ? ` Last contact at ${clockTime(lastContact / 1000)}.` : "";
    [text, mood] = [(troubles.get(feeds.nodes) ?? "The cluster is not answering.") + when, "trouble"];
  } else if (anyTrouble) [text, mood] = [anyTrouble, "trouble"];
  else if (isPaused) [text, mood] = ["Paused", "warning"];
  else if (!$("#silent").hidden) [text, mood] = ["Partly out of date", "warning"];
  else if (!lastContact) text = "Connecting";
  setText($("#status"), text);
  $("#status").className = mood;
  document.body.classList.toggle("stale", isStale);
}

function showFooter(section, name, shown, total) {
  const footer =
    section.querySelector("footer") ??
    section.appendChild(element("footer", {}, element("span"), element("button", {}, "Show more")));
  const [note, more] = footer.children;
  const empty = $("#filter").value ? "Nothing matches the filter." : section.dataset.empty;
  const advice = shown < MOST_ROWS ? "" : ". Filter to see the others.";
  setText(note, total ? `${figure(shown)} of ${figure(total)}${advice}` : (empty ?? ""));
  footer.hidden = total > 0 && shown === total;
  more.hidden = shown >= Math.min(total, MOST_ROWS);
  more.onclick = () => {
    limits[name] = Math.min(shown * 5, MOST_ROWS);
    refreshAll();
  };
}

function showTable(section, name, { rows, total }) {
  (section.table ??= new Table(section)).show(rows);
  showFooter(section, name, Object.keys(rows).length, total);
}

function showTables(tables) {
  for (const [id, table] of Object.entries(tables)) showTable($(`#${id}`), id, table);
}

function showTotalsAndTables({ totals, tables }) {
  for (const [name, total] of Object.entries(totals)) {
    const box = $(`[data-total="${name}"]`);
    setText(box, figure(total));
    box.classList.toggle("some", total !== 0);
  }
  showTables(tables);
}

function describeSilence([process, heard]) {
  const calls = heard ? `are shown as they were at ${clockTime(heard)}` : "cannot be shown yet";
  return `The ${process} is not answering. It may be holding the GIL. Its unfinished calls ${calls}.`;
}

function showWork(answer) {
  document.title = `localray at ${answer.address}`;
  setText($("#address"), answer.address);
  setText($("#history"), answer.history);
  setText($("#silent"), answer.silent.slice(0, 5).map(describeSilence).join("\n"));
  $("#silent").hidden = !answer.silent.length;
  showTotalsAndTables(answer);
  showStatus();
}

// Their titles come from programs, so these sections are never looked up by a selector.
function showPublished(tables) {
  const parent = $("#published");
  const sections = new Map([...parent.children].map((section) => [section.firstChild.textContent, section]));
  for (const [title, section] of sections) if (!Object.hasOwn(tables, title)) section.remove();
  Object.entries(tables).forEach(([title, table], index) => {
    const section = sections.get(title) ?? element("section", {}, element("h2", {}, title));
    if (parent.children[index] !== section) parent.insertBefore(section, parent.children[index] ?? null);
    showTable(section, `published:${title}`, table);
  });
}

function showTimeline(answer) {
  timeline.show(answer);
  showFooter($("#timeline"), "timeline", answer.rows.length, answer.total);
}

const timeline = new Timeline($("#timeline"), () => feeds.timeline.refresh());
const logs = new Logs($("#logs"), () => feeds.logs.refresh());
const feeds = {
  nodes: new Feed("nodes", showTables),
  work: new Feed("work", showWork),
  jobs: new Feed("jobs", showTables),
  events: new Feed("events", showTables),
  published: new Feed("published", showPublished),
  timeline: new Feed("timeline", showTimeline, () => timeline.parameters),
  store: new Feed("store", showTotalsAndTables),
  logs: new Feed("logs", (answer) => logs.show(answer, $("#filter").value), () => logs.parameters),
};

function refreshAll() {
  for (const feed of Object.values(feeds)) feed.refresh();
}

function onFilter() {
  logs.choose();
  refreshAll();
}

$("#filter").oninput = onFilter;
$("#pause").onclick = () => {
  isPaused = !isPaused;
  $("#pause").setAttribute("aria-pressed", isPaused);
  showStatus();
  if (!isPaused) refreshAll();
};
addEventListener("follow-log", ({ detail }) => logs.open(detail));
addEventListener("follow-filter", ({ detail }) => {
  $("#filter").value = detail.filter;
  onFilter();
  if (detail.section) $(`#${detail.section}`).scrollIntoView();
});
document.onvisibilitychange = () => isPaused || document.hidden || refreshAll();
setInterval(showStatus, INTERVAL);
refreshAll();
