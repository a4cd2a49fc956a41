// The chosen request's story: each attempt, and each side's states in it.

const MAX_SHOWN_ATTEMPTS = 100;
const MAX_UNFOLDED_STATES = 12;

function showStory(request, processes) {
  const panel = byId("story");
  panel.scrollTop = 0;
  if (!request) {
    fill(panel, [element("p.quiet", "No request matches.")]);
    return;
  }
  const processOf = (operation) => processes.find(({ name }) => name === operation.process);
  const all = request.attempts.length;
  const skipped = Math.max(0, all - MAX_SHOWN_ATTEMPTS);
  const attempts = request.attempts
    .slice(skipped)
    .flatMap(({ moment, causes, sides }, index) => [
      element("h3", `Attempt ${skipped + index + 1} of ${all}, at ${moment}`),
      ...causes.map((cause) => element("p.cause", cause)),
      ...sides.map((each) => side(each, processOf(each))),
    ]);
  const remarks = skipped ? [`fsmkv replay --key has the ${grouped(skipped)} earlier attempts too.`] : [];
  fill(panel, [
    element("h2.key", request.key),
    ...attempts,
    ...[...remarks, ...request.silences].map((sentence) => element("p.quiet", sentence)),
  ]);
}

function side(operation, { fate }) {
  const stages = operation.stages.map(([state, trigger, seconds]) =>
    element(
      "tr",
      element("td", swatch(phaseOf(state)), state),
      element("td.quiet", `on ${trigger}`),
      element("td.number", duration(seconds)),
    ),
  );
  const table = element("table", stages);
  const ended = operation.status === "OPEN" ? ` (${fate})` : "";
  return element(
    `article.${toneOf(operation.status)}`,
    element("h4", element("b", operation.process), operation.heading),
    stages.length > MAX_UNFOLDED_STATES
      ? element("details", element("summary", counted(stages.length, "state")), table)
      : table,
    operation.details.map((detail) => element("p.quiet", detail)),
    operation.status === "NONE"
      ? []
      : [element("p", badge(operation.status), ` ${operation.length}${ended}`), element("p", operation.why)],
  );
}
