// What is wrong, each with a way to the rank that it names.

// A live run's findings are news. Those of a run that has ended are told as its past.
function findingsView(findings, runs, now) {
  const items = findings.map((finding) => {
    const { cause, rank, phase, since, message } = finding;
    const run = runOf(finding, runs);
    const ended = !isLive(run);
    const where = [finding.run, rank != null && `rank ${rank}`, phase].filter(Boolean);
    return h(
      "li.finding",
      { key: findingKey(finding), class: `${severity([cause])}${ended ? " past" : ""}`, "data-cause": cause },
      h(
        "header",
        null,
        h("h2", null, ended ? pastName(cause) : causeName(cause)),
        h("span.where", null, where.map((part, index) => [index > 0 && " · ", named(part)])),
        h("time", null, `${ended ? "" : "began "}${age(now - since)} ago`),
      ),
      h("p", null, prose(message)),
      run.ranks.some((each) => each.rank === rank) &&
        h("button.link", { onclick: () => goToRank(run, rank) }, "Show rank ", named(rank)),
    );
  });
  return items.length > 0 && h("ul.findings", { "aria-label": "Findings" }, items);
}

const findingKey = ({ run, cause, rank, name }) => JSON.stringify([run, cause, rank, name]);

const isSameFinding = (one, other) => findingKey(one) === findingKey(other) && one.since === other.since;

const runOf = (finding, runs) => runs.find((run) => run.findings.some((own) => isSameFinding(own, finding)));

// For the tab's title and for screen readers.
function headline(finding, runs) {
  const what = isLive(runOf(finding, runs)) ? causeName(finding.cause) : `${finding.run} ${pastName(finding.cause)}`;
  return finding.rank == null ? what : `${what}, rank ${finding.rank}`;
}

function goToRank(run, rank) {
  update(viewOf(run), { open: true, rank });
  const row = document.querySelector(`[data-run="${CSS.escape(run.id)}"] [data-rank="${CSS.escape(rank)}"]`);
  row.querySelector("button").focus({ preventScroll: true });
  row.scrollIntoView();
}
