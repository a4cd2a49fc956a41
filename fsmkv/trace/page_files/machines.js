// Each machine as states in a line, with arcs that go forward above it and back below, and then row by row.

const STATE = { width: 98, height: 26, pitch: 132 };
const ARC = { least: 20, rise: 14, spread: 5, margin: 12 };

function drawn(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return fill(made, children);
}

function machineCard({ name, states, rows: listed }) {
  const rows = listed.map(([from, trigger, to, count]) => ({ from, trigger, to, count }));
  const taken = rows.filter((row) => row.count).length;
  const byState = states
    .map((state) => [state, rows.filter((row) => row.from === state).sort((a, b) => b.count - a.count)])
    .filter(([, leaving]) => leaving.length);
  const used = states.filter((state) => rows.some((row) => row.from === state || row.to === state));
  return element(
    "article.card.machine",
    element("h3", name, element("span.quiet", `${taken} of ${rows.length} rows taken`)),
    diagram(name, used, rows),
    element(
      "dl",
      byState.flatMap(([state, leaving]) => [element("dt", state), element("dd", leaving.map(rule))]),
    ),
  );
}

function rule({ from, trigger, to, count }) {
  const text = `${trigger} ${from === to ? "↺" : `→ ${to}`}`;
  return count
    ? element("span.rule.taken", text, element("b", ` ×${grouped(count)}`))
    : element("span.rule", text);
}

function diagram(name, states, rows) {
  const arcs = states
    .flatMap((from, start) =>
      states.map((to, end) => {
        const between = rows.filter((row) => row.from === from && row.to === to);
        return { start, end, between, count: between.reduce((sum, row) => sum + row.count, 0) };
      }),
    )
    .filter(({ start, end, between }) => start !== end && between.length)
    .map((each) => ({ ...each, direction: Math.sign(each.end - each.start) }))
    .map((each) => ({
      ...each,
      left: Math.min(each.start, each.end),
      right: Math.max(each.start, each.end),
    }));
  stack(arcs);
  arcs.sort((a, b) => a.count - b.count); // the busiest are drawn on top
  const tallest = (direction) =>
    Math.max(0, ...arcs.map((each) => (each.direction === direction) * each.height));
  const room = (direction) => STATE.height / 2 + tallest(direction) + ARC.margin;
  const [width, height] = [states.length * STATE.pitch, room(1) + room(-1)];
  const boxes = states.map((state, index) => {
    return stateBox(
      state,
      index,
      rows.some((row) => row.count && (row.from === state || row.to === state)),
    );
  });
  const frame = { width, height, viewBox: `0 ${-room(1)} ${width} ${height}` };
  return drawn(
    "svg",
    { ...frame, role: "img", "aria-label": `The ${name} machine` },
    ...arcs.map(arc),
    ...boxes,
  );
}

const centreOf = (index) => (index + 0.5) * STATE.pitch;

// Gives each arc a height that clears the shorter ones which it passes over.
function stack(arcs) {
  arcs.sort((a, b) => a.right - a.left - (b.right - b.left));
  arcs.forEach((upper, index) => {
    const isUnder = (each) =>
      each.direction === upper.direction && each.left < upper.right && upper.left < each.right;
    upper.height = Math.max(
      ARC.least,
      ...arcs
        .slice(0, index)
        .filter(isUnder)
        .map((each) => each.height + ARC.rise),
    );
  });
}

function stateBox(state, index, wasReached) {
  const { width, height } = STATE;
  return drawn(
    "g",
    { class: wasReached ? "state taken" : "state" },
    drawn("rect", { x: centreOf(index) - width / 2, y: -height / 2, width, height, rx: 7 }),
    drawn("text", { x: centreOf(index), y: 4 }, state),
  );
}

function arc({ start, end, direction, height, between, count }) {
  const distance = Math.abs(end - start);
  // Longer arcs leave and land nearer the middle of a state, so that they nest without crossing.
  const inset = direction * Math.max(3, STATE.width / 2 - 4 - distance * ARC.spread);
  const [from, to] = [centreOf(start) + inset, centreOf(end) - inset];
  const edge = (-direction * STATE.height) / 2;
  const peak = edge - direction * height;
  const bend = direction * 10;
  const path = `M${from},${edge} V${peak + bend} Q${from},${peak} ${from + bend},${peak}
    H${to - bend} Q${to},${peak} ${to},${peak + bend} V${edge - direction * 6}`;
  const head = `${to},${edge} ${to - 3.5},${edge - direction * 7} ${to + 3.5},${edge - direction * 7}`;
  return drawn(
    "g",
    { class: count ? "arc taken" : "arc" },
    drawn("title", {}, between.map((row) => `${row.trigger} ×${grouped(row.count)}`).join(", ")),
    drawn("path", { d: path }),
    drawn("polygon", { points: head }),
    drawn("text", { x: (from + to) / 2, y: peak + 4 }, count ? grouped(count) : ""),
  );
}
