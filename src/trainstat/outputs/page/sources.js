// The sources that give no answer, so that what is missing is not taken for healthy.

const MAX_PROBLEMS = 3;
const MAX_NAMES = 3;

const failing = (sources) => sources.filter((source) => source.problem != null);

function sourcesHeadline(sources) {
  const total = failing(sources).length;
  return total > 0 && `No answer from ${count(total)} of ${plural(sources.length, "source")}`;
}

function sourcesView(sources, view) {
  const all = failing(sources);
  const groups = view.allRows ? all.map((source) => [source]) : byProblem(all).slice(0, MAX_PROBLEMS);
  const items = groups.map(([{ name, problem }, ...alike]) =>
    h("li", { key: name }, h("b", null, named(name)), ": ", named(prose(problem)), alike.length > 0 && likewise(alike)),
  );
  const more = all.length - groups.flat().length;
  return all.length > 0 && h(
    "section.sources.warn",
    null,
    h("h2", null, sourcesHeadline(sources)),
    h("ul", null, items, more > 0 && h("li.dim", null, `and ${count(more)} more, with other problems`)),
    (view.allRows || all.length > groups.length) && listToggle(view, all.length, "source"),
  );
}

// The largest group first. Problems are alike if only the source's name and numbers differ, an HTTP status aside.
function byProblem(sources) {
  const groups = new Map();
  for (const source of sources) {
    const kind = source.problem.replaceAll(source.name, "").replace(/(status \d+)|\d+/g, "$1");
    if (!groups.has(kind)) groups.set(kind, []);
    groups.get(kind).push(source);
  }
  return [...groups.values()].sort((one, other) => other.length - one.length);
}

function likewise(sources) {
  const names = sources.slice(0, MAX_NAMES).map(({ name }, index) => [index > 0 && ", ", named(name)]);
  const more = sources.length - names.length;
  return h("div.dim", null, "Likewise ", names, more > 0 && ` and ${count(more)} more`);
}
