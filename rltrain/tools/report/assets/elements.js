"use strict";
// Every node is made here, and a string only ever becomes a text node.

// Control characters, those that would reorder the text around them, and spaces without width.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2066-\u2069\ufeff]/g;

const visible = (text) => text.replace(UNSEEN, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);

function fill(node, children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) node.append(typeof child === "string" ? visible(child) : child);
  }
  return node;
}

/** `kind` is "tag.class.class". */
function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return fill(node, children);
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return fill(node, children);
}

/** `options` are [value, text] pairs. */
function menu(name, options, chosen, choose) {
  const select = el("select", options.map(([, text]) => el("option", text)));
  select.name = name;
  select.selectedIndex = Math.max(0, options.findIndex(([value]) => value === chosen));
  select.onchange = () => choose(options[select.selectedIndex][0]);
  return el("label", name, select);
}

function input(name, properties, change) {
  const field = Object.assign(el("input"), { name }, properties);
  field.oninput = () => change(field.value);
  return el("label", name, field);
}

function button(text, click) {
  return Object.assign(el("button", text), { onclick: click });
}

function table(heads, rows) {
  const row = (tag) => (cells) => el("tr", cells.map((cell) => el(tag, cell)));
  return el("div.card.scrolls", el("table", el("thead", row("th")(heads)), el("tbody", rows.map(row("td")))));
}

function painted(node, colour) {
  node.style.setProperty("--colour", colour);
  return node;
}

const named = (run) => el("span.run", painted(el("i.dot"), run.colour), run.name);
const unique = (values) => [...new Set(values)];
const sum = (values) => values.reduce((total, value) => total + value, 0);
const least = (items, key) => items.reduce((a, b) => (key(b) < key(a) ? b : a));
const whole = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function number(value, digits = 4) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) return value.toExponential(digits - 2).replace(/\.?0+e/, "e");
  const notation = size >= 1e4 ? "compact" : "standard";
  return (value + 0).toLocaleString("en", { maximumSignificantDigits: digits, notation });
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds, 3)} s`;
  return seconds < 7200 ? `${number(seconds / 60, 3)} min` : `${number(seconds / 3600, 3)} h`;
}
