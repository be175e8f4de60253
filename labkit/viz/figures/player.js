// Plays the scenes that player.py and packing.py pack into a figure. It draws by the same rules as still.py.
// The script around this one defines ELEMENT, the name of the element that carries the scenes.

/**
 * @typedef {{fill?: string, stroke?: string, weight?: number, dash?: boolean, opacity?: number, tint?: number,
 *   round?: number, head?: boolean, bend?: number, closed?: boolean, color?: string, size?: number,
 *   bold?: boolean, mono?: boolean, anchor?: string, halo?: boolean}} Style
 * @typedef {[control: number, option: number][]} Sets
 * @typedef {{key: string, kind: string, at: number[], label: string[], style: Style, tip: string, sets: Sets}} Shape
 * @typedef {{name: string, width: number, height: number, least: number, drag: boolean}} Panel
 * @typedef {{label: string, kind: string, options: string[], start: number}} Control
 * @typedef {{opening: number, scenes: [key: string, caption: number, lists: number[]][]}} Story
 * @typedef {{panels: Panel[], controls: Control[], stories: Story[], seconds: number, captions: string[],
 *   styles: [string, unknown][][], lists: number[][],
 *   shapes: [string, string, number[], string[], number, string, Sets][]}} Data
 * @typedef {{group: SVGElement, shape: Shape, from: number[], now: number[], fresh: boolean}} Drawn
 */

const MOVE_MS = 550;
const TEXT_SIZE = 12; // pixels, unless a style says otherwise
const STRETCH = 1.25; // the most that a panel which can squeeze grows beyond its width
const SANS = "system-ui, Helvetica, Arial, sans-serif";
const MONO = "Menlo, Consolas, DejaVu Sans Mono, monospace";
const HUES = ["#8a8f98", "#E5484D", "#2F81F7"]; // of shapes.py. Text in them is mixed with the page's ink, for contrast.
const ICONS = { back: "M1 1h2v10H1zM11 1v10L4 6z", next: "M9 1h2v10H9zM1 1v10l7-5z", play: "M2 0v12l10-6z", pause: "M2 1h3v10H2zM7 1h3v10H7z" };
const ruler = /** @type {CanvasRenderingContext2D} */ (document.createElement("canvas").getContext("2d"));

/** @template {Element} T @param {T} node @param {Record<string, unknown>} attributes */
function set(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined) node.removeAttribute(name);
    else node.setAttribute(name, String(value));
  }
  return node;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {Element} parent @param {K} tag @param {Record<string, unknown>} attributes
 */
function add(parent, tag, attributes = {}, words = "") {
  const node = parent.appendChild(set(document.createElement(tag), attributes));
  node.textContent = words;
  return node;
}

/** @param {Element} parent @param {string} tag @param {Record<string, unknown>} attributes */
function addSvg(parent, tag, attributes = {}) {
  return parent.appendChild(set(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes));
}

/** One panel's SVG. It squeezes the shapes sideways to its own width, and leaves text at full size. */
class Stage {
  /** @param {Element} parent @param {Panel} panel @param {(sets: Sets) => void} choose */
  constructor(parent, panel, choose) {
    const least = Math.min(panel.least, panel.width);
    const frame = add(parent, "div");
    Object.assign(frame.style, { flex: `${panel.width - least + 1} 1 ${least}px`, maxWidth: `${panel.width * (least < panel.width ? STRETCH : 1)}px` });
    this.panel = panel;
    this.choose = choose;
    this.squeeze = 1;
    /** @type {Map<string, Drawn>} */
    this.drawn = new Map();
    this.svg = addSvg(frame, "svg", { role: "group", "aria-label": panel.name, "data-panel": panel.name });
    this.svg.style.height = `${panel.height}px`;
    this.hatch = `lkf-${Math.random().toString(36).slice(2)}`;
    const tile = { id: this.hatch, width: 5, height: 5, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" };
    addSvg(addSvg(this.svg, "pattern", tile), "rect", { width: 1.3, height: 5, fill: "currentColor", opacity: 0.6 });
    new ResizeObserver(() => {
      this.squeeze = frame.clientWidth / panel.width || 1;
      for (const item of this.drawn.values()) this.place(item);
    }).observe(frame);
    if (panel.drag) {
      this.svg.classList.add("lkf-drag");
      this.svg.onpointerdown = (event) => {
        this.svg.setPointerCapture(event.pointerId);
        this.drag(event);
      };
      this.svg.onpointermove = (event) => this.svg.hasPointerCapture(event.pointerId) && this.drag(event);
    }
  }

  /** Choose the shape nearest to the pointer. @param {PointerEvent} event */
  drag(event) {
    const targets = [...this.drawn.values()].filter((item) => item.shape.sets.length).map((item) => {
      const { x, y, width, height } = item.group.getBoundingClientRect();
      return { sets: item.shape.sets, distance: Math.hypot(x + width / 2 - event.clientX, y + height / 2 - event.clientY) };
    });
    if (targets.length) this.choose(targets.reduce((a, b) => (b.distance < a.distance ? b : a)).sets);
  }

  /** Take on a scene's shapes. They stay where they were until `move` is called. @param {Shape[]} shapes */
  show(shapes) {
    const before = this.drawn;
    const kinds = new Map(shapes.map((shape) => [shape.key, shape.kind]));
    for (const [key, item] of before) if (kinds.get(key) !== item.shape.kind) item.group.remove();
    this.drawn = new Map();
    let last = /** @type {Element} */ (this.svg.firstElementChild);
    for (const shape of shapes) {
      let item = before.get(shape.key);
      if (item?.shape.kind !== shape.kind) {
        item = { group: addSvg(this.svg, "g", { "data-key": shape.key }), shape, from: shape.at, now: shape.at, fresh: true };
        this.dress(item);
      } else if (item.shape !== shape) {
        const from = item.now.length === shape.at.length ? item.now : shape.at;
        Object.assign(item, { shape, from, now: from });
        this.dress(item);
      } else item.from = item.now;
      if (last.nextElementSibling !== item.group) last.after(item.group);
      last = item.group;
      this.drawn.set(shape.key, item);
    }
  }

  /** Put the shapes part of the way to their places. @param {number} part */
  move(part) {
    for (const item of this.drawn.values()) {
      const { at, style } = item.shape;
      if (item.fresh) set(item.group, { opacity: (style.opacity ?? 1) * part });
      item.fresh &&= part < 1;
      if (item.now === at) continue;
      item.now = part < 1 ? at.map((to, i) => item.from[i] + (to - item.from[i]) * part) : at;
      this.place(item);
    }
  }

  /** Give a shape its elements, colours and behaviour. @param {Drawn} item */
  dress(item) {
    const { group, shape } = item;
    const { kind, style, tip, sets } = shape;
    /** @param {string} colour */
    const paint = (colour) => (colour === "paper" ? "var(--paper)" : colour === "hatch" ? `url(#${this.hatch})` : colour);
    group.replaceChildren();
    if (kind !== "text") {
      const line = { "stroke-width": style.weight, "stroke-dasharray": style.dash && "4 3", "fill-opacity": style.tint };
      const outline = addSvg(group, kind === "box" ? "rect" : kind === "dot" ? "circle" : "path", line);
      Object.assign(outline.style, { fill: paint(style.fill ?? "none"), stroke: paint(style.stroke ?? "none") });
      if (style.head) addSvg(group, "path", { d: "M1 0L-7 -4V4Z" }).style.fill = paint(style.stroke ?? "none");
    }
    if (shape.label.length) {
      const label = addSvg(group, "text", { "text-anchor": style.anchor ?? "middle" });
      const ink = style.color ?? "currentColor";
      Object.assign(label.style, { font: font(style), fill: HUES.includes(ink) ? `color-mix(in srgb, ${ink} 70%, currentColor)` : paint(ink) });
      if (style.halo) Object.assign(label.style, { stroke: paint("paper"), strokeWidth: 3, paintOrder: "stroke" });
    }
    if (tip) addSvg(group, "title").textContent = tip;
    const button = sets.length > 0 && !this.panel.drag;
    const name = tip || (button ? shape.label[0] ?? shape.key : undefined);
    set(group, { opacity: style.opacity, "aria-label": name, role: button ? "button" : undefined, tabindex: button ? 0 : undefined });
    group.onclick = button ? () => this.choose(sets) : null;
    group.onkeydown = (event) => {
      if (!button || (event.key !== "Enter" && event.key !== " ")) return;
      event.preventDefault();
      event.stopPropagation();
      this.choose(sets);
    };
    this.place(item);
  }

  /** @param {Drawn} item */
  place({ group, now, shape: { kind, style, label } }) {
    // Every x and every width squeezes, but a dot's radius does not.
    const at = now.map((n, i) => (i % 2 || (kind === "dot" && i) ? n : n * this.squeeze));
    const [outline, head] = group.children;
    const size = style.size ?? TEXT_SIZE;
    let [x, y, room] = at;
    if (kind === "box") {
      const [, , width, height] = at;
      set(outline, { x, y, width: Math.max(width, 0), height: Math.max(height, 0), rx: style.round });
      x += width / 2;
      y += height / 2;
      room = height >= size - 1 ? width - 2 : 0;
    } else if (kind === "dot") {
      set(outline, { cx: x, cy: y, r: room });
      room *= 2;
    } else if (kind === "text") room ||= Infinity;
    else if (at.length >= 4) {
      const [x1, y1] = at.slice(-2);
      let [x0, y0] = at.slice(-4);
      let path = `M${at.join(" ")}`;
      if (style.bend) {
        const push = (2 * style.bend) / (Math.hypot(x1 - x0, y1 - y0) || 1);
        [x0, y0] = [(x0 + x1) / 2 + (y1 - y0) * push, (y0 + y1) / 2 - (x1 - x0) * push];
        path = `M${x} ${y}Q${x0} ${y0} ${x1} ${y1}`;
      }
      set(outline, { d: path + (style.closed ? "Z" : "") });
      if (style.head) set(head, { transform: `translate(${x1} ${y1}) rotate(${(Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI})` });
    }
    const text = group.querySelector("text");
    if (!text) return;
    if (room < Infinity) ruler.font = font(style);
    text.textContent = label.find((words) => room === Infinity || ruler.measureText(words).width <= room) ?? "";
    set(text, { x, y: y + 0.35 * size });
  }
}

/** @param {Style} style */
function font(style) {
  return `${style.bold ? 600 : 400} ${style.size ?? TEXT_SIZE}px ${style.mono ? MONO : SANS}`;
}

/** Some frames have no storage. @param {(storage: Storage) => unknown} use */
function stored(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

/** The controls, the stages, the buttons and the caption of one figure. */
class Player {
  /** @param {HTMLElement} body @param {Data} data @param {string} name under which the browser keeps the reader's place */
  constructor(body, data, name) {
    const styles = data.styles.map((entries) => Object.fromEntries(entries));
    /** @type {Shape[]} */
    this.shapes = data.shapes.map(([key, kind, steps, label, style, tip, sets]) => {
      const tenths = [0, 0];
      const at = steps.map((step, i) => (tenths[i % 2] += step) / 10);
      return { key, kind, at, label, style: styles[style], tip, sets };
    });
    this.data = data;
    this.setting = data.controls.map((control) => control.start);
    this.index = this.story.opening;
    this.chosenKey = ""; // of the scene that the reader went to, which moving a control must not lose
    this.stepped = false;
    this.timer = 0;
    this.frame = 0;
    this.name = name;
    Object.assign(this, stored((storage) => JSON.parse(storage.getItem(name) ?? "{}")));

    body.replaceChildren();
    set(body, { tabindex: -1 });
    const bar = add(body, "div", { class: "lkf-controls" });
    this.updates = data.controls.map((control, number) => this.addControl(bar, control, number));
    const panels = add(body, "div", { class: "lkf-panels" });
    this.stages = data.panels.map((panel) => new Stage(panels, panel, (sets) => this.choose(sets)));

    const transport = add(body, "div", { class: "lkf-transport" });
    if (data.stories.every((story) => story.scenes.length === 1)) transport.style.display = "none";
    /** @param {string} name @param {string} icon @param {() => void} act */
    const button = (name, icon, act) => {
      const node = add(transport, "button", { type: "button", "aria-label": name, title: name });
      addSvg(addSvg(node, "svg", { viewBox: "0 0 12 12" }), "path", { d: icon });
      node.onclick = act;
      return node;
    };
    button("Previous step", ICONS.back, () => this.step(this.index - 1));
    this.playButton = set(button("Play", ICONS.play, () => this.play(!this.timer)), { class: "lkf-play" });
    button("Next step", ICONS.next, () => this.step(this.index + 1));
    this.scrubber = add(transport, "input", { type: "range", min: 0, "data-scrubber": "", "aria-label": "Step" });
    this.scrubber.oninput = () => this.step(this.scrubber.valueAsNumber, false);
    this.counter = add(transport, "output", { "aria-live": "off" });
    this.caption = add(body, "div", { class: "lkf-caption", "aria-live": "polite" });
    body.onkeydown = (event) => this.press(event);
    this.draw(false);
  }

  get story() {
    const { controls, stories } = this.data;
    return stories[this.setting.reduce((sum, option, i) => sum * controls[i].options.length + option, 0)];
  }

  /** Returns a function that shows the control's option. @param {Element} bar @param {Control} control @param {number} number */
  addControl(bar, { kind, label, options }, number) {
    if (kind === "hidden") return () => {};
    const group = add(bar, "div", { class: "lkf-control", role: "group", "aria-label": label });
    add(group, "span", {}, label);
    if (kind === "slider") {
      const slider = add(group, "input", { type: "range", min: 0, max: options.length - 1, "aria-label": label });
      const readout = add(group, "output");
      readout.style.minWidth = `${Math.max(...options.map((option) => option.length))}ch`;
      slider.oninput = () => this.choose([[number, slider.valueAsNumber]]);
      return () => {
        slider.valueAsNumber = this.setting[number];
        readout.textContent = slider.ariaValueText = options[this.setting[number]];
      };
    }
    const buttons = options.map((option) => add(group, "button", { type: "button" }, option));
    buttons.forEach((node, option) => (node.onclick = () => this.choose([[number, option]])));
    return () => buttons.forEach((node, option) => set(node, { "aria-pressed": option === this.setting[number] }));
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const { key, target } = event;
    if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    const to = { ArrowLeft: this.index - 1, ArrowRight: this.index + 1, Home: 0, End: Infinity }[key];
    const slides = target instanceof HTMLInputElement && (key === "ArrowUp" || key === "ArrowDown" || (to !== undefined && target !== this.scrubber));
    const presses = target instanceof HTMLButtonElement && (key === " " || key === "Enter");
    if (!slides && !presses && to === undefined && key !== " ") return;
    event.stopPropagation(); // every other key is the notebook's
    if (slides || presses) return;
    event.preventDefault();
    if (to === undefined) this.play(!this.timer);
    else this.step(to);
  }

  keepPlace() {
    const { setting, index, chosenKey, stepped } = this;
    stored((storage) => storage.setItem(this.name, JSON.stringify({ setting, index, chosenKey, stepped })));
  }

  /** Change controls. A reader who has stepped stays on the same step; otherwise the most telling one shows. @param {Sets} sets */
  choose(sets) {
    if (sets.every(([control, option]) => this.setting[control] === option)) return;
    for (const [control, option] of sets) this.setting[control] = option;
    const { scenes, opening } = this.story;
    const same = this.chosenKey ? scenes.findIndex(([key]) => key === this.chosenKey) : -1;
    this.index = !this.stepped ? opening : same >= 0 ? same : Math.min(this.index, scenes.length - 1);
    this.draw(true);
    this.keepPlace();
  }

  /** @param {number} index */
  step(index, moving = true) {
    this.play(false);
    this.go(index, moving);
    this.keepPlace();
  }

  /** @param {number} index @param {boolean} moving */
  go(index, moving) {
    this.index = Math.max(0, Math.min(index, this.story.scenes.length - 1));
    this.chosenKey = this.story.scenes[this.index][0];
    this.stepped = true;
    this.draw(moving);
  }

  /** Play or pause. The first play, and a play from the last scene, start at the beginning. @param {boolean} on */
  play(on) {
    const atEnd = () => this.index === this.story.scenes.length - 1;
    const advance = () => {
      this.go(this.index + 1, true);
      if (atEnd() || !this.caption.isConnected) this.play(false);
    };
    clearInterval(this.timer);
    this.timer = on ? setInterval(advance, this.data.seconds * 1000) : 0;
    const name = on ? "Pause" : "Play";
    set(this.playButton, { "aria-label": name, title: name });
    this.playButton.querySelector("path")?.setAttribute("d", on ? ICONS.pause : ICONS.play);
    if (on && (atEnd() || !this.stepped)) this.go(0, false);
    else if (on) advance();
  }

  /** @param {boolean} moving */
  draw(moving) {
    const { scenes } = this.story;
    const [, caption, lists] = scenes[this.index];
    this.stages.forEach((stage, panel) => {
      let number = 0;
      stage.show(this.data.lists[lists[panel]].map((difference) => this.shapes[(number += difference)]));
    });
    for (const update of this.updates) update();
    this.caption.textContent = this.data.captions[caption];
    this.counter.textContent = `${this.index + 1} / ${scenes.length}`;
    set(this.scrubber, { max: scenes.length - 1, "aria-valuetext": `${this.index + 1} of ${scenes.length}` });
    this.scrubber.valueAsNumber = this.index;

    const still = !moving || matchMedia("(prefers-reduced-motion: reduce)").matches;
    const start = performance.now();
    const move = () => {
      const part = still ? 1 : Math.min((performance.now() - start) / MOVE_MS, 1);
      for (const stage of this.stages) stage.move(part * part * (3 - 2 * part));
      if (part < 1) this.frame = requestAnimationFrame(move);
    };
    cancelAnimationFrame(this.frame);
    move();
  }
}

// A custom element wakes whenever it joins a page, however late a notebook attaches the output.
if (!customElements.get(ELEMENT)) {
  customElements.define(ELEMENT, class extends HTMLElement {
    /** @type {Player | null | undefined} */
    player;

    async connectedCallback() {
      const root = this.parentElement;
      const body = root?.querySelector(".lkf-body");
      if (this.player !== undefined || !root || !(body instanceof HTMLElement)) return;
      this.player = null;
      const bytes = Uint8Array.from(atob(this.dataset.scenes ?? ""), (letter) => letter.charCodeAt(0));
      const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
      const name = `labkit figure: ${bytes.slice(-8)}`; // gzip ends with the checksum and the length of the scenes
      this.player = new Player(body, await new Response(unpacked).json(), name);
      root.dataset.figure = "live";
    }
  });
}
