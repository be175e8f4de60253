// Sends files to uploader.py in pieces, since Jupyter drops the connection at a message of 10 MiB.

const PIECE = 4 * 2 ** 20; // bytes

export default {
  render({ model, el }) {
    const button = Object.assign(document.createElement("button"), { className: "jupyter-widgets jupyter-button widget-button widget-upload" });
    const input = Object.assign(document.createElement("input"), { type: "file", multiple: true });
    button.textContent = "Upload";
    button.title = "A config.json, a recipe file, a memory snapshot or a saved timeline";
    button.onclick = () => input.click();
    el.append(button);

    let answer; // settles the message that is on its way, with whether to go on
    model.on("msg:custom", ({ go }) => answer?.(go));
    const send = (message, buffers) => new Promise((resolve) => {
      answer = resolve;
      model.send(message, undefined, buffers);
    });

    input.onchange = async () => {
      const files = [...input.files];
      input.value = ""; // so that the same file can be chosen again
      if (!(await send({ begin: files.map(({ name, size }) => ({ name, size })) }))) return;
      for (const [number, file] of files.entries()) {
        for (let start = 0; start < file.size; start += PIECE) {
          if (!(await send({ file: number }, [await file.slice(start, start + PIECE).arrayBuffer()]))) return;
        }
      }
      await send({ end: true });
    };
  },
};
