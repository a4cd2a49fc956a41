// Reads the data, fills the header, and connects the controls to the timeline.

const URGENCY = { open: 0, failed: 1, ok: 2, none: 2 };
const urgencyOf = (request) => URGENCY[toneOf(request.statuses[0])];

const ORDERS = {
  trouble: (a, b) => urgencyOf(a) - urgencyOf(b) || a.start - b.start,
  start: (a, b) => a.start - b.start,
  length: (a, b) => a.place - b.place,
};
const CONTROLS = ["key", "show", "status", "order", "scale", "since", "until"];
const MAX_LISTED_STALLS = 3;
const SAVE_MILLISECONDS = 300; // browsers limit how often a page may change its history

// What a request is, and how slow, comes with the data, the slowest first. This adds only what drawing needs.
function described(request, place) {
  const operations = request.attempts.flatMap((attempt) => attempt.sides);
  const names = [...new Set(operations.map((each) => each.process))].sort(byName);
  const lanes = new Map(names.map((name) => [name, []]));
  for (const operation of operations) lanes.get(operation.process).push(operation);
  const { start, end } = spanOf(operations);
  const searched = `${request.key}\n${printable(request.key)}`.toLowerCase();
  return { ...request, place, operations, lanes, start, seconds: end - start, searched };
}

const byName = new Intl.Collator("en", { numeric: true }).compare;

function showHeader({ faults, notes, processes, stalls, counts, origin }) {
  const events = counted(
    processes.reduce((sum, process) => sum + process.events, 0),
    "event",
  );
  const verdict = faults.length
    ? "These traces break the rules."
    : `Replayed ${events}; every invariant held.`;
  fill(byId("verdict"), [verdict]).className = faults.length ? "failed" : "ok";
  if (origin) byId("verdict").after(element("p.quiet", `Times count from ${origin}`));
  const summaries = processes.map(({ name, address, events, fate }) => {
    return element(
      "li",
      element("b", name),
      element("span.quiet", ` ${address} · ${counted(events, "event")} · ${fate}`),
    );
  });
  fill(byId("processes"), summaries);
  fill(byId("totals"), [
    totals(counted(counts.requests, "request"), counts.ofRequests),
    totals("Operations", counts.ofOperations),
  ]);
  const longest = [...stalls].sort((a, b) => b.seconds - a.seconds).slice(0, MAX_LISTED_STALLS);
  fill(byId("notices"), [
    ...faults.map((fault) => element("li.failed", fault)),
    ...[...notes, ...longest.map((stall) => stall.sentence)].map((note) => element("li.open", note)),
  ]);
}

function totals(title, counts) {
  const listed = counts.map(([status, count]) => `${statusName(status)} ${grouped(count)}`);
  return element("li", element("b", title), element("span.quiet", ` ${listed.join(" · ")}`));
}

function offerStatuses(requests, statuses) {
  const select = byId("status");
  const chosen = select.value;
  select.length = 1;
  for (const status of statuses) {
    const count = requests.filter((request) => request.statuses.includes(status)).length;
    if (count) select.add(new Option(`${statusName(status)} (${grouped(count)})`, status));
  }
  setControl("status", chosen);
}

// A list whose choice is gone takes its first.
function setControl(id, value) {
  byId(id).value = value;
  if (byId(id).selectedIndex < 0) byId(id).selectedIndex = 0;
}

function matching(requests) {
  const [typed, status] = [byId("key").value, byId("status").value];
  const [since, until] = [byId("since").valueAsNumber, byId("until").valueAsNumber]; // NaN if empty
  const text = typed.toLowerCase();
  const wasOpen = ({ start, seconds }) => !(start + seconds < since || start > until);
  const order = ORDERS[byId("order").value];
  return requests
    .filter((request) => request.searched.includes(text) && (!status || request.statuses.includes(status)))
    .filter((request) => request.operations.some(wasOpen))
    .sort((a, b) => (b.key === typed) - (a.key === typed) || order(a, b));
}

function listenToKeys() {
  byId("controls").addEventListener("submit", (event) => event.preventDefault());
  byId("key").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== "ArrowDown") return;
    event.preventDefault();
    byId("timeline").focus();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("key")) return;
    event.preventDefault();
    byId("key").focus();
  });
}

function main() {
  const data = JSON.parse(byId("data").textContent);
  const rows = data.rows.map(described);
  const lists = { requests: rows.filter((row) => row.isRequest), others: rows.filter((row) => !row.isRequest) };
  const listed = () => lists[byId("show").value];
  showHeader(data);
  fill(
    byId("legend"),
    [...Object.keys(PHASES), "stalled"].map((phase) => element("span", swatch(phase), phase)),
  );
  byId("machines").append(...data.machines.map(machineCard));

  let saving;
  function save() {
    const controls = Object.fromEntries(CONTROLS.map((id) => [id, byId(id).value]));
    history.replaceState({ controls, chosen: timeline.chosen?.key }, "");
  }
  const timeline = new Timeline(rows, data.stalls, (request) => {
    showStory(request, data.processes);
    clearTimeout(saving);
    saving = setTimeout(save, SAVE_MILLISECONDS);
  });
  function filter(chosen) {
    const shown = matching(listed());
    const noun = byId("show").value === "requests" ? "request" : "other key";
    fill(byId("count"), [`${grouped(shown.length)} of ${counted(listed().length, noun)}`]);
    timeline.show(shown, byId("status").value, chosen);
  }
  byId("controls").addEventListener("input", ({ target }) => {
    if (target.id === "show") offerStatuses(listed(), data.statuses);
    // Typing a key looks for a request. Every other control leaves the chosen one chosen, if it still shows.
    if (target.id === "scale") timeline.draw();
    else filter(target.id === "key" && target.value ? null : timeline.chosen);
    save();
  });
  listenToKeys();

  const { controls = {}, chosen = data.key } = history.state ?? {};
  const hasIt = (list) => list.some((row) => row.key === data.key);
  const startsWithOthers = lists.requests.length ? !hasIt(lists.requests) && hasIt(lists.others) : rows.length;
  setControl("show", controls.show ?? (startsWithOthers ? "others" : "requests"));
  offerStatuses(listed(), data.statuses);
  for (const [id, value] of Object.entries(controls)) setControl(id, value);
  filter(listed().find((row) => row.key === chosen));
}

main();
