// Polls the server, and holds what the viewer has opened or points at.

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;

let latest = null; // the status document
let answeredAt = null; // by the viewer's clock
const views = new Map(); // by a run's id
const sourceList = {}; // the view of the sources

// Of the runs that had ended when they were first seen, only the top one starts open.
function viewOf(run) {
  if (!views.has(run.id)) views.set(run.id, { open: isLive(run) || run === latest.runs[0], machines: {} });
  return views.get(run.id);
}

function update(view, changes) {
  Object.assign(view, changes);
  render();
}

let rendering = false;

function render() {
  if (rendering) return; // removing a focused element fires its `blur`, which asks again
  rendering = true;
  try {
    draw(latest);
  } finally {
    rendering = false;
  }
}

function draw(status) {
  const { runs, sources = [] } = status;
  const findings = status.findings.map((finding) => [finding, runOf(finding, runs)]);
  const live = runs.filter(isLive).length;
  const [unknown, ended] = [runs.filter(isUnknown).length, runs.filter(hasEnded).length];
  const summary = [live > 0 && plural(live, "live run"), unknown > 0 && `${unknown} unknown`, ended > 0 && `${ended} ended`];
  const current = findings.filter(([, run]) => isLive(run));
  // While a run is live, the title is about live runs alone.
  const headlines = (live > 0 ? current : findings).map(([finding, run]) => headline(finding, run, status));
  const missing = sourcesHeadline(sources);
  if (missing) headlines.push(missing);
  document.title = [...headlines.slice(0, 1), "trainstat"].join(" · ");
  patch(document.getElementById("summary"), summary.filter(Boolean).join(", "));
  patch(document.getElementById("announcement"), headlines.join("; "));
  document.getElementById("empty").hidden = runs.length > 0 || Boolean(missing);
  patch(
    document.querySelector("main"),
    sourcesView(sources, sourceList),
    findingsView(current, status) || (live > 0 && noFindings(status)),
    errorList(Object.entries(status.errors), () => " in this server"),
    runs.map((run) => runView(run, status)),
  );
}

function showProblem(text, ...more) {
  const stale = latest && ` This is what it last said, at ${clock(answeredAt)}.`;
  document.body.classList.toggle("stale", text != null);
  if (text) document.title = "Not connected · trainstat";
  patch(document.getElementById("connection"), text && h("p", null, h("b", null, text), stale, more));
}

// The status document, or else what went wrong.
async function ask() {
  try {
    // Not a bare path: `fetch` refuses to resolve one against an address that has a password in it.
    const url = new URL("status.json", location.origin + location.pathname);
    const reply = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (reply.ok) return { status: await reply.json() };
    if (reply.status === 401) return { problem: "The server refused the token.", refused: true };
    return { problem: `The server answered with HTTP status ${reply.status}.` };
  } catch {
    return { problem: "No answer from the server." };
  }
}

async function poll() {
  const { status, problem, refused } = await ask();
  // A promise resolves once, so there is one next poll however often the button is pressed.
  new Promise((next) => {
    // Asking again unbidden would open the browser's password prompt every second.
    if (!refused) setTimeout(next, POLL_MS);
    const retry = h("button.link", { onclick: next }, "Try again");
    showProblem(problem, refused && [" Give the token as the password, with any user name. ", retry]);
  }).then(poll);
  if (status) {
    [latest, answeredAt] = [status, Date.now() / 1000];
    for (const id of views.keys()) if (!status.runs.some((run) => run.id === id)) views.delete(id);
    render();
  }
}

poll();
