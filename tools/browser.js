// The part of browser.py that runs in the page.
globalThis.driver = {
  panel: () => jupyterapp.shell.currentWidget,
  all: (selector) => [...driver.panel().node.querySelectorAll(selector)],
  charts: () => driver.all("svg.marks, [data-figure]").filter((svg) => svg.getBoundingClientRect().height > 0),

  async open(path, shouldStart) {
    for (const panel of [...jupyterapp.shell.widgets("main")]) {
      await panel.sessionContext?.shutdown();
      if (panel.sessionContext) panel.dispose();
    }
    const kernelPreference = shouldStart ? undefined : { shouldStart, canStart: false };
    const panel = await jupyterapp.commands.execute("docmanager:open", { path, kernelPreference });
    await panel.context.ready;
    await panel.revealed;
  },

  idle() {
    const kernel = driver.panel()?.sessionContext?.session?.kernel;
    return kernel?.connectionStatus === "connected" && kernel.status === "idle";
  },

  runAll() {
    driver.ran = false;
    jupyterapp.commands.execute("notebook:run-all-cells").finally(() => (driver.ran = true));
  },

  async execute(code) {
    const reply = await driver.panel().sessionContext.session.kernel.requestExecute({ code, silent: true }).done;
    return reply.content;
  },

  append(source) {
    const { content } = driver.panel();
    content.model.sharedModel.addCell({ cell_type: "code", source });
    content.activeCellIndex = content.widgets.length - 1;
    jupyterapp.commands.execute("notebook:run-cell");
  },

  // An idle kernel does not mean that the charts are drawn.
  settled() {
    const widgets = driver.all('[data-mime-type="application/vnd.jupyter.widget-view+json"]');
    const drawn = (node) => node.querySelector("[data-state] > .labkit-view");
    const failed = (node) => node.querySelector(".labkit-error:not(:empty)") || /error/i.test(node.innerText);
    const waiting = (node) => /Loading widget/.test(node.innerText) || !node.querySelector(".lm-Widget");
    const ours = driver.all(".labkit-display");
    return !widgets.some(waiting) && ours.every((node) => drawn(node) || failed(node));
  },

  problems() {
    const found = driver.all(".labkit-error:not(:empty)").map((node) => node.textContent);
    const clips = [...document.querySelectorAll("svg.marks clipPath")].map((clip) => clip.id);
    if (new Set(clips).size < clips.length) found.push("two charts share a clip path");
    if (driver.all('[data-prediction=""]').length) found.push("a prediction's script did not run");
    const broken = /Error displaying widget|Error loading script|javascript error|Failed to load/i;
    found.push(...driver.all(".jp-OutputArea-output").map((node) => node.innerText).filter((t) => broken.test(t)));
    [...driver.panel().content.model.cells].forEach((cell, index) => {
      if (cell.type !== "code" || !cell.sharedModel.getSource().trim()) return;
      if (cell.executionCount === null) found.push(`cell ${index} did not run`);
      for (const output of cell.outputs.toJSON()) {
        if (output.output_type === "error") found.push(`cell ${index}: ${output.ename}: ${output.evalue}`);
        if (output.name === "stderr") found.push(`cell ${index} warns: ${output.text}`);
      }
    });
    return found;
  },

  // Answer each open prediction, as a learner must before the cells below it show.
  predict(root = driver.panel().node) {
    for (const question of root.querySelectorAll('[data-prediction="open"]')) {
      const input = question.querySelector("input");
      if (input) Object.assign(input, input.type === "radio" ? { checked: true } : { value: "10" });
      const press = (key) => question.querySelector("svg")?.dispatchEvent(new KeyboardEvent("keydown", { key }));
      for (let point = 0; point < 12; point++) ["ArrowUp", "ArrowUp", "ArrowRight"].forEach(press);
      question.querySelector(".lkp-commit").click();
    }
  },

  async move(control, back) {
    const cell = control.closest(".jp-Cell");
    const picture = () => [...cell.querySelectorAll("svg.marks")].map((svg) => svg.innerHTML).join(); // eslint-disable-line no-restricted-properties -- it is only read
    const before = picture();
    const start = performance.now();
    const key = back || +control.ariaValueNow >= +control.ariaValueMax ? "ArrowLeft" : "ArrowRight";
    if (control.tagName === "BUTTON") control.click();
    else control.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true, cancelable: true }));
    while (performance.now() - start < 60000) {
      await new Promise(requestAnimationFrame);
      const now = performance.now();
      if (picture() !== before) return now - start;
    }
    return null;
  },

  async theme(dark) {
    const theme = `JupyterLab ${dark ? "Dark" : "Light"}`;
    await jupyterapp.commands.execute("apputils:change-theme", { theme });
    while (document.body.dataset.jpThemeName !== theme || document.getElementById("jupyterlab-splash"))
      await new Promise((resolve) => setTimeout(resolve, 100));
  },

  // Returns whether there is more below.
  scroll(top) {
    const { outerNode, widgets } = driver.panel().content;
    outerNode.scrollTop = top;
    return widgets.at(-1).node.getBoundingClientRect().bottom > innerHeight - 30;
  },
};
