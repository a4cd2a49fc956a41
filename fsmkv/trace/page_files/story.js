// The chosen request's story: each attempt, and each side's states in it.

const MAX_SHOWN_ATTEMPTS = 100;

function showStory(request) {
  const panel = byId("story");
  panel.scrollTop = 0;
  if (!request) {
    fill(panel, [element("p.quiet", "No request matches.")]);
    return;
  }
  const all = request.attempts.length;
  const skipped = Math.max(0, all - MAX_SHOWN_ATTEMPTS);
  const attempts = request.attempts
    .slice(skipped)
    .flatMap(({ moment, sides }, index) => [
      element("h3", `Attempt ${skipped + index + 1} of ${all}, at ${moment}`),
      ...sides.map(side),
    ]);
  const remarks = skipped ? [`fsmkv replay --key has the ${grouped(skipped)} earlier attempts too.`] : [];
  fill(panel, [
    element("h2.key", request.key),
    ...attempts,
    ...[...remarks, ...request.silences].map((sentence) => element("p.quiet", sentence)),
  ]);
}

function side(operation) {
  const stages = operation.stages.map(([state, trigger, seconds]) =>
    element(
      "tr",
      element("td", swatch(phaseOf(state)), state),
      element("td.quiet", `on ${trigger}`),
      element("td.number", duration(seconds)),
    ),
  );
  const when = ` ${operation.status === "OPEN" ? "for" : "after"} ${duration(operation.seconds)}`;
  return element(
    `article.${toneOf(operation.status)}`,
    element("h4", element("b", operation.process), " ", operation.action),
    element("table", stages),
    operation.remarks.map((remark) => element("p.quiet", remark)),
    operation.status === "NONE"
      ? []
      : [element("p", badge(operation.status), when), element("p", operation.why)],
  );
}
