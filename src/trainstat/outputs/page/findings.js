// What is wrong, each with a way to the rank that it names.

function findingsView(findings, runs, now) {
  const items = findings.map((finding) => {
    const { cause, rank, phase, since, message } = finding;
    const run = runs.find((each) => each.findings.some((own) => isSameFinding(own, finding)));
    const where = [finding.run, rank != null && `rank ${rank}`, phase].filter(Boolean);
    return h(
      "li.finding",
      { key: findingKey(finding), class: severity([cause]), "data-cause": cause },
      h(
        "header",
        null,
        h("h2", null, causeName(cause)),
        h("span.where", null, where.map((part, index) => [index > 0 && " · ", named(part)])),
        h("time", null, `began ${age(now - since)} ago`),
      ),
      h("p", null, message),
      run?.ranks.some((each) => each.rank === rank) &&
        h("button.link", { onclick: () => goToRank(run, rank) }, "Show rank ", named(rank)),
    );
  });
  return items.length > 0 && h("ul.findings", { "aria-label": "Findings" }, items);
}

const findingKey = ({ run, cause, rank, name }) => JSON.stringify([run, cause, rank, name]);

const isSameFinding = (one, other) => findingKey(one) === findingKey(other) && one.since === other.since;

function goToRank(run, rank) {
  update(viewOf(run), { open: true, rank });
  const row = document.querySelector(`[data-run="${CSS.escape(run.id)}"] [data-rank="${CSS.escape(rank)}"]`);
  row.querySelector("button").focus({ preventScroll: true });
  row.scrollIntoView();
}
