// What is wrong, each with a way to the rank and the machine that it names.

// Takes pairs of a finding and its run. A live run's are news. Those of any other run are told as its past.
function findingsView(findings, status) {
  const items = findings.map(([finding, run]) => {
    const { cause, host, phase, reason, since, message } = finding;
    const ended = !isLive(run);
    const where = [finding.run, hostWorthNaming(finding, run, status), culpritWords(finding), phase].filter(Boolean);
    const rank = culprits(finding).find((label) => run.ranks.some((each) => each.rank === label));
    return h(
      "li.finding",
      { key: findingKey(finding), class: `${severity([cause])}${ended ? " past" : ""}`, "data-cause": cause },
      h(
        "header",
        null,
        h("h2", null, ended ? pastName(cause) : causeName(cause), reason && [" (", named(reason), ")"]),
        h("span.where", null, where.map((part, index) => [index > 0 && " · ", named(part)])),
        h("time", null, `${ended ? "" : "began "}${age(status.time - since)} ago`),
      ),
      h("p", null, prose(message)),
      rank != null && h("button.link", { onclick: () => goToRank(run, rank) }, "Show rank ", named(rank)),
      run.machines?.some((machine) => machine.host === host) &&
        h("button.link", { onclick: () => goToMachine(run, host) }, "Show machine ", named(host)),
    );
  });
  return items.length > 0 && h("ul.findings", { "aria-label": "Findings" }, items);
}

// Green only if all of the job can be seen.
function noFindings({ findings, runs, sources = [] }) {
  const words = findings.length > 0 ? "No findings in a live run" : "No findings";
  const isPartial = failing(sources).length > 0 || runs.some((run) => isLive(run) && run.ranks.some(isUnknown));
  return isPartial ? h("p.dim", null, `${words} among the machines that answer`) : h("p.clear", null, words);
}

const culprits = ({ rank, ranks }) => (ranks?.length ? ranks : rank == null ? [] : [rank]);

function culpritWords(finding) {
  const ranks = culprits(finding);
  return ranks.length > 0 && `${ranks.length > 1 ? "ranks" : "rank"} ${spans(ranks)}`;
}

// On a machine's own page, its name says nothing.
const hostWorthNaming = ({ host }, run, status) =>
  (status.sources?.length > 0 || run.ranks.some((rank) => rank.host !== host)) && host;

const findingKey = ({ run, cause, rank, name, ranks, host }) => JSON.stringify([run, cause, rank, name, ranks, host]);

const isSameFinding = (one, other) => one.since === other.since && findingKey(one) === findingKey(other);

const runOf = (finding, runs) => runs.find((run) => run.findings.some((own) => isSameFinding(own, finding)));

// For the tab's title and for screen readers.
function headline(finding, run, status) {
  const what = isLive(run) ? causeName(finding.cause) : `${finding.run} ${pastName(finding.cause)}`;
  return [what, hostWorthNaming(finding, run, status), culpritWords(finding)].filter(Boolean).join(", ");
}

function goToRank(run, rank) {
  update(viewOf(run), { open: true, rank });
  goToRow(run, `.ranks [data-rank="${CSS.escape(rank)}"]`);
}

function goToMachine(run, host) {
  viewOf(run).machines.opened = { host };
  update(viewOf(run), { open: true });
  goToRow(run, `.machines [data-host="${CSS.escape(host)}"]`);
}

function goToRow(run, selector) {
  const row = document.querySelector(`[data-run="${CSS.escape(run.id)}"] > ${selector}`);
  row.querySelector("button").focus({ preventScroll: true });
  row.scrollIntoView();
}
