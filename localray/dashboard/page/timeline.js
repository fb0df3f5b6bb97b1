// Draws the bars of timeline.py on a canvas, and chooses the window. Times are in microseconds.

import { colourOf, figure, follow } from "./tables.js";

const GUTTER = 230;
const AXIS = 22;
const ROW = 20;
const SECOND = 1e6;
const SHORTEST_WINDOW = 20;
const STEPS = [
  ...[1, 10, 100, 1e3, 1e4, 1e5].flatMap((size) => [size, 2 * size, 5 * size]),
  ...[1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 86400].map((s) => s * SECOND),
];

function duration(length) {
  const units = [["h", 3600 * SECOND], ["min", 60 * SECOND], ["s", SECOND], ["ms", 1e3], ["µs", 1]];
  const [unit, size] = units.find(([, size]) => length >= size) ?? units.at(-1);
  return `${Number((length / size).toPrecision(3))} ${unit}`;
}

function clock(time, step) {
  const digits = Math.ceil(Math.log10(SECOND / step));
  const whole = new Date(time / 1e3).toLocaleTimeString("en-GB");
  return digits > 0 ? `${whole}.${String(time % SECOND).padStart(6, "0").slice(0, digits)}` : whole;
}

function describe(bar) {
  const length = duration(bar.end - bar.start);
  const when = `from ${clock(bar.start, 1e3)}`;
  if (bar.count > 1) {
    const failed = bar.failed ? `, ${figure(bar.failed)} failed` : "";
    return `${figure(bar.count)} tasks, such as ${bar.name}${failed}\n${length}, ${when}`;
  }
  const state = bar.failed ? "Failed after" : bar.running ? "Running for" : "Took";
  return `${bar.name}\n${state} ${length}, ${when}`;
}

export class Timeline {
  #window = {};
  #data = { start: 0, end: 1, rows: [] };
  #drag = null;

  constructor(section, onChange) {
    this.canvas = section.querySelector("canvas");
    this.tip = section.querySelector("#tip");
    this.presets = section.querySelectorAll("[data-last]");
    this.section = section;
    this.onChange = onChange;

    for (const button of this.presets) {
      button.onclick = () => this.#choose({ last: button.dataset.last * SECOND }, button);
    }
    for (const button of section.querySelectorAll("[data-move]")) {
      button.onclick = () => this.#move(Number(button.dataset.move));
    }
    this.canvas.onpointerdown = (event) => {
      this.canvas.setPointerCapture(event.pointerId);
      this.#drag = [event.offsetX, event.offsetX];
    };
    this.canvas.onpointermove = (event) => this.#point(event);
    this.canvas.onpointerup = (event) => this.#release(event);
    this.canvas.onpointercancel = () => (this.#drag = null);
    this.canvas.onpointerleave = () => (this.tip.hidden = true);
    addEventListener("resize", () => this.#draw());
  }

  get parameters() {
    return { ...this.#window, width: Math.max(1, this.section.clientWidth - GUTTER) };
  }

  show(data) {
    this.#data = data;
    this.canvas.hidden = !data.rows.length;
    this.#draw();
  }

  #choose(window, preset) {
    this.#window = window;
    for (const button of this.presets) button.setAttribute("aria-pressed", button === preset);
    this.onChange();
  }

  #zoom(start, end) {
    start = Math.max(0, Math.floor(start));
    end = Math.max(Math.ceil(end), start + SHORTEST_WINDOW);
    this.show({ ...this.#data, start, end }); // At once, and in more detail with the answer.
    this.#choose({ start, end });
  }

  #move(direction) {
    const { start, end } = this.#data;
    const half = (end - start) / 2;
    if (direction) this.#zoom(start + direction * half, end + direction * half);
    else this.#zoom(start - half, end + half);
  }

  get #scale() {
    return (this.canvas.clientWidth - GUTTER) / (this.#data.end - this.#data.start);
  }

  #xOf(time) {
    return GUTTER + (time - this.#data.start) * this.#scale;
  }

  #timeAt(x) {
    return this.#data.start + (Math.max(x, GUTTER) - GUTTER) / this.#scale;
  }

  #under({ offsetX, offsetY }) {
    const row = this.#data.rows[Math.floor((offsetY - AXIS) / ROW)];
    const [time, slack] = [this.#timeAt(offsetX), 2 / this.#scale];
    const near = (by) => row?.bars.find((bar) => bar.start - by <= time && time <= bar.end + by);
    return { row, bar: offsetX >= GUTTER && (near(0) ?? near(slack)) };
  }

  #point(event) {
    if (this.#drag) {
      this.#drag[1] = event.offsetX;
      this.#draw();
    }
    const { bar } = this.#under(event);
    this.tip.hidden = !bar || this.#drag !== null;
    if (!bar) return;
    this.tip.textContent = describe(bar);
    this.tip.style.left = `${Math.min(event.clientX + 12, innerWidth - 340)}px`;
    this.tip.style.top = `${event.clientY + 16}px`;
  }

  #release(event) {
    const [left, right] = (this.#drag ?? [0, 0]).sort((a, b) => a - b);
    this.#drag = null;
    if (right - left > 4 && right > GUTTER) return this.#zoom(this.#timeAt(left), this.#timeAt(right));
    this.#draw();
    const { row, bar } = this.#under(event);
    if (bar && row.log && event.button === 0) follow({ type: "log", log: row.log, task: bar.task });
  }

  #draw() {
    const { canvas } = this;
    if (canvas.hidden) return;
    const [width, height] = [canvas.clientWidth, AXIS + ROW * this.#data.rows.length];
    canvas.style.height = `${height}px`;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const theme = (name) => style.getPropertyValue(`--${name}`);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";

    this.#drawAxis(pen, theme, width, height);
    this.#data.rows.forEach((row, index) => this.#drawRow(pen, theme, width, row, AXIS + index * ROW));
    if (this.#drag) {
      pen.globalAlpha = 0.25;
      pen.fillStyle = theme("accent");
      pen.fillRect(this.#drag[0], 0, this.#drag[1] - this.#drag[0], height);
    }
  }

  #drawAxis(pen, theme, width, height) {
    const { start, end } = this.#data;
    const least = 120 / Math.abs(this.#scale);
    const step = STEPS.find((size) => size >= least) ?? Math.ceil(least);
    pen.fillStyle = theme("faint");
    pen.fillText(`${duration(end - start)} shown`, 0, AXIS / 2);
    for (let time = Math.ceil(start / step) * step; time < end; time += step) {
      const [x, text] = [Math.round(this.#xOf(time)), clock(time, step)];
      pen.fillStyle = theme("line");
      pen.fillRect(x, 4, 1, height);
      pen.fillStyle = theme("faint");
      if (x + 4 + pen.measureText(text).width < width) pen.fillText(text, x + 4, AXIS / 2);
    }
  }

  #drawRow(pen, theme, width, row, y) {
    const write = (text, x, room, colour) => {
      pen.save();
      pen.beginPath();
      pen.rect(x, y, room, ROW);
      pen.clip();
      pen.fillStyle = colour;
      pen.fillText(text, x, y + ROW / 2);
      pen.restore();
    };
    write(row.node, 0, 62, theme("faint"));
    write(row.title, 66, GUTTER - 74, theme("text"));
    const failure = theme("bad");
    for (const bar of row.bars) {
      const left = Math.max(GUTTER, Math.round(this.#xOf(bar.start)));
      const span = Math.min(width, Math.round(this.#xOf(bar.end))) - left;
      if (span < 0) continue;
      pen.fillStyle = bar.failed ? failure : colourOf(bar.name);
      pen.fillRect(left, y + 2, Math.max(1, bar.count === 1 && span > 3 ? span - 1 : span), ROW - 4);
      if (span > 32) write(bar.name, left + 4, span - 7, "#fff");
    }
  }
}
