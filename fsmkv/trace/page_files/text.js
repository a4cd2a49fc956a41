// Elements, words and numbers. A trace's text enters the page only through `fill`.
"use strict";

const byId = (id) => document.getElementById(id);

// Control, direction and invisible characters are spelled out, so no key can pass for another.
function printable(text) {
  return text.replace(/[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu, (found) => {
    return `\\u{${found.codePointAt(0).toString(16)}}`;
  });
}

function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(typeof child === "string" ? printable(child) : child);
  return parent;
}

// `element("td.number", ...)` is a <td> of the class "number".
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  return fill(made, children.flat());
}

const grouped = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds < 1e-3) return `${(seconds * 1e6).toFixed(0)} us`;
  return seconds < 1 ? `${(seconds * 1e3).toFixed(1)} ms` : `${seconds.toFixed(2)} s`;
}

const toneOf = (status) => ({ OK: "ok", OPEN: "open", NONE: "none" })[status] ?? "failed";
const statusName = (status) => (status === "NONE" ? "NO OUTCOME" : status);
const badge = (status) => element(`span.badge.${toneOf(status)}`, statusName(status));

const PHASES = {
  waiting: [],
  unready: ["WRITING", "MATCHED"],
  moving: ["COPYING", "SERVING"],
  confirming: ["CONFIRMING"],
  stopping: ["DRAINING", "CLOSING", "STOPPING"],
};
const swatch = (phase) => element(`span.swatch.${phase}`);
const phaseOf = (state) => Object.keys(PHASES).find((phase) => PHASES[phase].includes(state)) ?? "waiting";
