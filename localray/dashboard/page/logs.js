// Shows the answers of logs.py, and keeps what the reader has chosen to see.

import { setText } from "./tables.js";

const FIRST_LINES = 1000;

export class Logs {
  #log = "";
  #task = "";
  #lines = FIRST_LINES;
  #isJustOpened = false;
  #isNew = true; // The reader has asked for something else since the last answer.

  constructor(section, onChange) {
    const find = (selector) => section.querySelector(selector);
    this.section = section;
    this.onChange = onChange;
    this.menu = find("select");
    this.search = find("input");
    this.task = find("#log-task");
    this.note = find("#log-note");
    this.panes = [find("#log-text"), find("#log-errors")];

    this.menu.onchange = () => this.choose(this.menu.value);
    this.search.oninput = () => this.choose(this.#log, this.#task);
    this.task.lastChild.onclick = () => this.choose(this.#log);
    this.note.lastChild.onclick = () => {
      this.#lines *= 5;
      this.#isNew = true;
      onChange();
    };
  }

  get parameters() {
    return { log: this.#log, task: this.#task, search: this.search.value, lines: this.#lines };
  }

  // With no log, the server chooses one.
  choose(log = "", task = "") {
    [this.#log, this.#task, this.#lines, this.#isNew] = [log, task, FIRST_LINES, true];
    this.onChange();
  }

  open({ log, task }) {
    this.search.value = "";
    this.choose(log, task);
    this.#isJustOpened = true;
    this.section.scrollIntoView();
  }

  show({ choices, chosen, text, errors, has_more, note }, isFiltered) {
    this.#log = chosen;
    this.#showMenu(choices, chosen);
    this.task.hidden = !this.#task;
    setText(this.task.firstChild, `The lines of the task ${this.#task}.`);
    const lack = text || errors ? "" : this.#explainEmptiness(isFiltered);
    setText(this.note.firstChild, `${lack} ${note}`.trim());
    this.note.lastChild.hidden = !has_more;
    this.note.hidden = !(lack || note);
    this.#showText(this.panes[0], text);
    this.#showText(this.panes[1], errors);
    // This section ends the page, so only now that it has its lines is there room to scroll to it.
    if (this.#isJustOpened) this.section.scrollIntoView();
    this.#isNew = this.#isJustOpened = false;
  }

  #showMenu(choices, chosen) {
    const source = JSON.stringify(choices);
    if (this.menu.source !== source) {
      this.menu.source = source;
      this.menu.replaceChildren(...Object.entries(choices).map(([key, label]) => new Option(label, key)));
    }
    if (this.menu.value !== chosen) this.menu.value = chosen;
    this.menu.hidden = this.search.hidden = !chosen;
  }

  #explainEmptiness(isFiltered) {
    if (!this.#log) return isFiltered ? "Nothing matches the filter." : "No worker has printed anything.";
    if (this.search.value) return "No line matches the search.";
    return this.#task ? "It has no lines of its own." : "This log is empty.";
  }

  // A pane that is scrolled back is being read, so it changes only at the reader's request.
  #showText(pane, text) {
    const below = pane.scrollHeight - pane.scrollTop - pane.clientHeight;
    if (below > 4 && !this.#isNew) return;
    pane.hidden = !text;
    setText(pane, text);
    const keepsPlace = this.#isNew && this.#lines > FIRST_LINES;
    pane.scrollTop = pane.scrollHeight - pane.clientHeight - (keepsPlace ? below : 0);
  }
}
