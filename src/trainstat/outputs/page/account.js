// What a run was, where its time was lost, and what would make it quicker.

function commandView(run) {
  if (!run.command) return false;
  const { line, status, stopped_for } = run.command;
  const how = [
    status != null ? `status ${status}` : !isLive(run) && "no status was recorded",
    stopped_for && `stopped by trainstat: ${causeName(stopped_for.cause)}`,
  ];
  return h("p.command", null, h("code", null, named(line)), " ", h("span.dim", null, how.filter(Boolean).join("; ")));
}

// With a name's latest attempt.
function lossesView(run, { runs, goodput = [] }) {
  const total = run === runs.find(({ name }) => name === run.name) && goodput.find((each) => each.run === run.name);
  if (!total || (total.attempts === 1 && isLive(run))) return false;
  const largest = Object.entries(total.lost).filter(([, share]) => share > 0.005).sort((a, b) => b[1] - a[1]);
  return h(
    "p.losses",
    null,
    total.attempts > 1 && [`Goodput of ${plural(total.attempts, "attempt")} in ${age(total.seconds)}: `, h("b", null, percent(total.share)), ". "],
    largest.length > 0 && h("span.dim", null, `Lost to ${largest.map(([kind, share]) => `${LOSSES[kind] ?? kind} ${percent(share)}`).join(", ")}`),
  );
}

function adviceView({ advice = [] }) {
  const items = advice.map(({ kind, message }) => h("li", { key: kind, "data-kind": kind }, h("b", null, "Advice "), prose(message)));
  return items.length > 0 && h("ul.advice", { "aria-label": "Advice" }, items);
}
