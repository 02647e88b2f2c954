// One run: how far it is, how fast, and where its time goes.

function runView(run, status) {
  const view = viewOf(run);
  // Findings that are no longer at the top of the page stay with their run.
  const past = run.findings.filter((own) => !status.findings.some((top) => isSameFinding(own, top)));
  const timeLabel = run.state === "running" ? "Where the time goes, recently" : "Where the time went";
  const toggle = { "aria-expanded": view.open, onclick: () => update(view, { open: !view.open }) };
  return h(
    "article.card",
    { key: run.id, "data-run": run.id },
    h(
      "header",
      null,
      h("h2", null, h("button.toggle", toggle, named(run.name))),
      stateLabel(runState(run)),
      h("span.dim", null, runFacts(run, status.time).join(" · ")),
    ),
    view.open && [
      findingsView(past, [run], status.time),
      figures(run),
      run.phases && h("section.time", null, h("small", null, timeLabel), phaseBar(run.phases), phaseLegend(run.phases)),
      runErrors(run),
      ranksView(run, view, status.time),
      charts(run, view),
      reports(run.ranks, run),
    ],
  );
}

// A run whose processes live is not "running" to its owner if they have stopped working.
function runState({ state, ranks }) {
  if (state !== "running" || ranks.some((rank) => rank.state === "running")) return state;
  return ["hung", "silent", "waiting"].find((word) => ranks.some((rank) => rank.state === word)) ?? state;
}

function runFacts({ ranks, world_size, started, end }, now) {
  const size = world_size > ranks.length ? `${ranks.length} of ${world_size} ranks, on this node` : plural(ranks.length, "rank");
  const states = [...new Set(ranks.map((rank) => rank.state))];
  const tally = states.map((state) => `${ranks.filter((rank) => rank.state === state).length} ${state}`);
  return [
    states.length > 1 ? `${size}: ${tally.join(", ")}` : size,
    end ? `${end.text} ${age(now - end.time)} ago, after ${age(end.time - started)}` : `started ${age(now - started)} ago`,
  ];
}

function figures(run) {
  const planned = run.step != null && run.planned_steps > 0;
  const progress = planned && [h("small", null, ` of ${count(run.planned_steps)}`), meter(run.step / run.planned_steps)];
  return facts("dl.figures", [
    ["Step", run.step != null && [count(run.step), progress]],
    ["Time left", age(run.seconds_left)],
    ["Steps/s", number(run.steps_per_second)],
    ["Samples/s", number(run.samples_per_second)],
    ["Tokens/s", number(run.tokens_per_second)],
    ["Loss", lossValue(run.loss, run.ranks)],
    ["Goodput", percent(run.goodput)],
  ]);
}

function runErrors({ ranks }) {
  const totals = new Map();
  for (const [kind, total] of ranks.flatMap((rank) => Object.entries(rank.errors))) {
    totals.set(kind, (totals.get(kind) ?? 0) + total);
  }
  return errorList([...totals], (kind) => {
    const affected = ranks.filter((rank) => Object.hasOwn(rank.errors, kind));
    return affected.length === 1 ? ` on rank ${affected[0].rank}` : ` on ${affected.length} ranks`;
  });
}
