// Reads the data, fills the header, and connects the controls to the timeline.

const URGENCY = { open: 0, failed: 1, ok: 2, none: 3 };
const urgencyOf = (status) => URGENCY[toneOf(status)];
const rankOf = (request) => Math.min(urgencyOf(request.status), URGENCY.ok);

const ORDERS = {
  trouble: (a, b) => rankOf(a) - rankOf(b) || a.start - b.start,
  start: (a, b) => a.start - b.start,
  length: (a, b) => b.seconds - a.seconds,
};

// A request is every operation of one key, and shows the most urgent of their statuses.
function described(request) {
  const operations = request.attempts.flatMap((attempt) => attempt.sides);
  const statuses = [...new Set(operations.map((each) => each.status))];
  const lanes = new Map(
    [...new Set(operations.map((each) => each.process))].sort().map((name) => [name, []]),
  );
  for (const operation of operations) lanes.get(operation.process).push(operation);
  const { start, end } = spanOf(operations);
  const [status] = statuses.sort((a, b) => urgencyOf(a) - urgencyOf(b));
  return {
    ...request,
    lanes,
    start,
    seconds: end - start,
    status,
    statuses: statuses.filter((each) => each === status || urgencyOf(each) < URGENCY.ok),
    searched: `${request.key}\n${printable(request.key)}`.toLowerCase(),
  };
}

function showHeader({ faults, notes, processes, origin }) {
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
  fill(byId("notices"), [
    ...faults.map((fault) => element("li.failed", fault)),
    ...notes.map((note) => element("li.open", note)),
  ]);
}

function offerStatuses(requests) {
  const counts = new Map();
  for (const status of requests.flatMap((request) => request.statuses)) {
    counts.set(status, (counts.get(status) ?? 0) + 1);
  }
  for (const [status, count] of [...counts].sort(([a], [b]) => urgencyOf(a) - urgencyOf(b))) {
    byId("status").add(new Option(`${statusName(status)} (${grouped(count)})`, status));
  }
}

function main() {
  const data = JSON.parse(byId("data").textContent);
  const requests = data.requests.map(described);
  showHeader(data);
  offerStatuses(requests);
  fill(
    byId("legend"),
    Object.keys(PHASES).map((phase) => element("span", swatch(phase), phase)),
  );
  byId("machines").append(...data.machines.map(machineCard));

  const timeline = new Timeline(requests, showStory);
  function filter() {
    const [typed, status] = [byId("key").value, byId("status").value];
    const text = typed.toLowerCase();
    const matching = requests
      .filter((request) => request.searched.includes(text) && (!status || request.statuses.includes(status)))
      .sort((a, b) => (b.key === typed) - (a.key === typed) || ORDERS[byId("order").value](a, b));
    fill(byId("count"), [`${grouped(matching.length)} of ${counted(requests.length, "request")}`]);
    timeline.show(matching);
  }
  for (const id of ["key", "status", "order"]) byId(id).addEventListener("input", filter);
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

  filter();
  const wanted = requests.find((request) => request.key === data.key);
  if (wanted) timeline.choose(wanted);
}

main();
