// Making elements, and writing numbers. Text is always set as text, never as markup.
/* exported add, addScroller, addSvg, addSwatch, clamp, formatBytes, formatCount, unpack */

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const formatCount = (count) => count.toLocaleString("en-US");

// The same text as units.format_bytes, which rounds halves to even.
function formatBytes(bytes) {
  const power = Math.max(0, UNITS.findLastIndex((_, power) => bytes >= 1024 ** power));
  const value = bytes / 1024 ** power;
  const decimals = value < 100 ? 2 : 1;
  const digits = power ? decimals : 0;
  const format = { minimumFractionDigits: digits, maximumFractionDigits: digits, useGrouping: false };
  return `${value.toLocaleString("en-US", { ...format, roundingMode: "halfEven" })} ${UNITS[power]}`;
}

function add(parent, tag, className = "", textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

// A box that scrolls sideways, by the arrow keys too.
function addScroller(parent) {
  return Object.assign(add(parent, "div", "labkit-scroll"), { tabIndex: 0 });
}

function addSvg(parent, tag, attributes = {}, text = "") {
  const node = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Words, after a square of their colour if they have one.
function addSwatch(parent, words, color) {
  if (color) add(parent, "span", "labkit-swatch").style.background = color;
  parent.append(words);
}

// The JSON that web.packed put into a script element.
async function unpack(script) {
  const response = await fetch(`data:;base64,${script.textContent}`);
  return new Response(response.body.pipeThrough(new DecompressionStream("gzip"))).json();
}
