// Draws the frames that frames.py makes. Notebooks and saved pages share this code.
/* exported Viewer */

const NARROW = 480; // pixels. Below this a chart is laid out again, since shrinking it would shrink its labels.
const LISTED = 3; // holders under each category
// How far from a plot a gesture may begin, in pixels: on its ribbon or its axis, or anywhere on its lanes.
const REACH = { plain: 45, withLanes: 200 };
// How far to each side of a click the highest instant is looked for, in pixels.
const AIM = { plain: 2, peak: 5 };
const HELP = "Drag to zoom, click to list what is alive, and double-click to reset.";
const WIDER = "Scroll the chart sideways to see all of it.";

// One chart under its heading.
class Panel {
  constructor(viewer) {
    this.viewer = viewer;
    this.root = add(viewer.charts, "div", "labkit-panel");
    this.title = add(this.root, "div", "labkit-title");
    this.subtitle = add(this.root, "div", "labkit-subtitle");
    this.chart = add(addScroller(this.root), "div");
    this.help = add(this.root, "div", "labkit-help");
    this.instant = add(this.root, "p", "labkit-text");
    this.holders = new HolderTable(this.root, [BY_CATEGORY, BY_HOLDER], LISTED);
    this.queue = Promise.resolve();
  }

  draw(content) {
    this.content = content;
    this.timelines = timelinesOf(content.spec, content.data);
    return this.zoom(null);
  }

  summary(index) {
    return (this.timelines[index].summary ??= this.timelines[index].read());
  }

  // The range to which a timeline is zoomed, if it is.
  range(index) {
    return this.zoomed && this.summary(index).axis === this.zoomed.summary.axis ? this.zoomed.range : null;
  }

  // Drawings take turns, so that a slow one cannot replace a later one.
  zoom(zoomed) {
    this.zoomed = zoomed;
    this.cursor?.remove();
    this.instant.textContent = "";
    this.holders.clear();
    const turn = this.queue.then(() => this.paint());
    this.queue = turn.catch(() => {});
    return turn;
  }

  async paint() {
    const { title, subtitle, spec, data } = JSON.parse(JSON.stringify(this.content)); // Vega marks its rows
    const room = this.root.clientWidth;
    const narrowed = room > 0 && room < NARROW && fitTo(spec, room);
    timelinesOf(spec, data).forEach(({ view, lacksBands }, index) => {
      if (!this.range(index) && !narrowed && !lacksBands) return;
      const summary = this.summary(index);
      summary.zoom(view, data, this.range(index) ?? summary.span, narrowed || summary.width);
    });
    const design = JSON.stringify(spec);
    if (design === this.design && !this.zoomed) {
      for (const [name, rows] of Object.entries(data)) this.view.data(name, rows);
      await this.view.resize().runAsync();
    } else {
      await this.embed({ ...spec, datasets: data });
      this.design = design;
    }
    const { scrollWidth, clientWidth } = this.chart.parentElement;
    const notes = [subtitle, this.zoomed?.summary.describeZoom(this.zoomed.range)];
    this.title.textContent = title;
    this.subtitle.textContent = notes.filter(Boolean).join(" · ");
    this.help.textContent = this.timelines.length ? HELP : scrollWidth > clientWidth + LEAST_DRAG ? WIDER : "";
    this.picture = null; // saving.js keeps one here
  }

  // The chart is drawn aside and then swapped in, so that nothing flickers.
  async embed(spec) {
    const chart = document.createElement("div");
    const { view } = await vegaEmbed(chart, spec, { renderer: "svg", actions: false, tooltip: { theme: "labkit" } });
    view.addEventListener("click", (_, item) => {
      const columns = Object.entries(item?.datum ?? {}).filter(([, value]) => typeof value !== "object");
      if (columns.length) this.viewer.send({ click: Object.fromEntries(columns) });
    });
    chart.classList.add("labkit-chart");
    if (this.timelines.length) {
      listenForGestures(chart, {
        zoom: (pressed, left, right) => this.onDrag(this.plotNear(pressed), left, right),
        pick: (click) => this.onClick(this.plotNear(click), click.clientX),
        reset: () => this.requestZoom(null),
      });
    }
    this.view?.finalize();
    this.chart.replaceWith(chart);
    this.chart = chart;
    this.view = view;
  }

  // The plot that a gesture means, if any. Its `place` turns an x in the window into one on its axis.
  plotNear({ clientX, clientY }) {
    const plots = Array.from(this.chart.querySelectorAll('[aria-roledescription="timeline"]'), (node, index) => {
      const { left, right, top, bottom, width } = node.getBoundingClientRect();
      const distance = Math.max(left - clientX, clientX - right, top - clientY, clientY - bottom);
      return { node, index, left, width, distance };
    });
    const [{ node, index, left, width, distance }] = plots.sort((a, b) => a.distance - b.distance);
    if (distance > (plots.length === 1 && this.content.spec.resolve ? REACH.withLanes : REACH.plain)) return null;
    const summary = this.summary(index);
    const range = this.range(index) ?? summary.span;
    return { node, summary, range, place: (x) => range[0] + clamp((x - left) / width, 0, 1) * (range[1] - range[0]) };
  }

  onDrag(plot, left, right) {
    const range = plot && [plot.place(left), plot.place(right)];
    if (range && range[0] < range[1]) this.requestZoom({ summary: plot.summary, range });
  }

  async requestZoom(zoomed) {
    if (this.viewer.askKernel({ zoom: zoomed?.range ?? null })) return;
    await this.zoom(zoomed);
    this.viewer.touch();
  }

  onClick(plot, x) {
    if (!plot) return;
    const { node, summary, range, place } = plot;
    const around = (pixels) => [place(x - pixels), place(x + pixels)];
    const isOnPeak = summary.highestIn(around(AIM.peak)) === summary.highestIn(range);
    const pick = around(isOnPeak ? AIM.peak : AIM.plain);
    if (this.viewer.askKernel({ pick })) return;
    const instant = summary.highestIn(pick);
    const box = node.getBBox();
    const along = Math.max(0, (summary.xs[instant] - range[0]) / (range[1] - range[0] || 1));
    const d = `M${box.x + along * box.width} ${box.y}v${box.height}`;
    this.cursor?.remove();
    this.cursor = addSvg(node.parentNode, "path", { d, stroke: "currentColor", "pointer-events": "none" });
    this.picture = null;
    this.instant.textContent = summary.describeInstant(instant);
    this.holders.show(summary, instant);
    this.viewer.touch();
  }
}

class Viewer {
  panels = [];

  // `send` takes a click or a drag, and says whether a kernel got it. `onchange` hears of each later drawing.
  constructor(parent, send, onchange) {
    if (!document.getElementById("labkit-hatch")) {
      const defs = `<svg width="0" height="0" style="position:absolute"><defs>${HATCH_PATTERN}</defs></svg>`;
      document.body.insertAdjacentHTML("beforeend", defs); // eslint-disable-line no-restricted-properties -- a constant
    }
    this.send = send;
    this.onchange = onchange;
    const root = add(parent, "div", "labkit-view");
    this.error = add(root, "pre", "labkit-error");
    const body = add(root, "div", "labkit-body");
    this.charts = add(body, "div");
    this.text = add(body, "p", "labkit-text");
    this.table = add(addScroller(body), "table", "labkit-table");
    this.code = Object.assign(add(body, "pre", "labkit-code"), { tabIndex: 0 });
  }

  // Whether a kernel will answer a gesture.
  askKernel(message) {
    return this.gestures && this.send(message);
  }

  touch() {
    this.changed = true;
    this.onchange?.();
  }

  // Frames that arrive during a drawing are dropped, all but the latest. `drawing` resolves once that is drawn.
  show(frame) {
    this.next = frame;
    this.drawing ??= this.drawLatest();
  }

  async drawLatest() {
    while (this.next) {
      const frame = this.next;
      this.next = null;
      await this.draw(frame).catch((error) => (this.error.textContent = `Could not draw the chart. ${error}`));
    }
    this.drawing = null;
  }

  async draw({ error = "", panels, text, table, code, gestures, alive }) {
    if (!error) {
      this.gestures = gestures;
      this.keepPanels(panels.length);
      await Promise.all(panels.map((content, index) => (this.panels[index] ??= new Panel(this)).draw(content)));
      // The kernel's answer to a click goes where the panel's own would.
      if (alive) {
        this.panels[0].instant.textContent = text;
        this.panels[0].holders.show(new Summary(alive), 0);
      }
      this.text.textContent = alive ? "" : text;
      fillTable(this.table, table);
      this.code.textContent = code;
    }
    this.error.textContent = error;
  }

  keepPanels(count) {
    for (const panel of this.panels.splice(count)) {
      panel.view?.finalize();
      panel.root.remove();
    }
  }

  close() {
    for (const panel of this.panels) panel.view?.finalize();
  }
}

// The first row is the headings.
function fillTable(table, rows) {
  table.replaceChildren();
  rows.forEach((cells, index) => {
    const row = table.insertRow();
    for (const cell of cells) add(row, index || !cell ? "td" : "th", "", cell);
  });
}
