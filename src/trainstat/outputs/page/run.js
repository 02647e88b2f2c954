// One run: how far it is, how fast, and where its time goes.

function runView(run, status) {
  const view = viewOf(run);
  // An ended run keeps its findings. They are folded away with it once another of its name has begun.
  const asNews = (own) => status.findings.find((each) => isSameFinding(own, each));
  const past = isLive(run) ? [] : run.findings.map((own) => asNews(own) ?? (view.open && own)).filter(Boolean);
  const state = runState(run);
  const whose = run.ranks.length > 1 ? "the ranks'" : "its";
  const toggle = { "aria-expanded": view.open, onclick: () => update(view, { open: !view.open }) };
  return h(
    "article.card",
    { key: run.id, "data-run": run.id },
    h(
      "header",
      null,
      h("h2", null, h("button.toggle", toggle, named(run.name))),
      h("span", null, stateLabel(state), run.end && howItEnded(state, run.end)),
      h("span.dim", null, runFacts(run, status.time).join(" · ")),
    ),
    findingsView(past, [run], status.time),
    view.open && [
      figures(run),
      run.phases &&
        h("section.time", null, h("small", null, timeCaption(whose, isLive(run))), phaseBar(run.phases), phaseLegend(run.phases)),
      runErrors(run),
      ranksView(run, view, status.time),
      charts(run, view),
      reports(run.ranks, run),
    ],
  );
}

const timeCaption = (whose, live) => `Share of ${whose} time, ${live ? "recently" : "over the whole run"}`;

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
    end ? `ended ${age(now - end.time)} ago, after ${age(end.time - started)}` : `started ${age(now - started)} ago`,
  ];
}

function figures(run) {
  const planned = run.step != null && run.planned_steps > 0;
  const progress = planned && [h("small", null, ` of ${count(run.planned_steps)}`), meter(run.step / run.planned_steps)];
  const rates = [run.steps_per_second, run.samples_per_second, run.tokens_per_second];
  const meaning = `Rates are ${isLive(run) ? "recent" : "averages over the whole run"}. By the clock means that evaluation and checkpoints count too.`;
  const list = facts("dl.figures", [
    ["Step", run.step != null && [count(run.step), progress]],
    ["Time left", age(run.seconds_left)],
    ["Steps/s", number(run.steps_per_second), "by the clock"],
    ["Samples/s", number(run.samples_per_second), "by the clock"],
    ["Tokens/s", number(run.tokens_per_second), "by the clock"],
    ["Loss", lossValue(run.loss, run.ranks)],
    ["Goodput", run.goodput != null && [percent(run.goodput), h("small", null, " of the run's time")]],
  ]);
  return list && h("section", null, list, rates.some((rate) => rate != null) && h("small.meaning", null, meaning));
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
