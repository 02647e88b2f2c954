// What ranks report by name: loops, logged values, pools, GC, optimisation and freezing.

// A pool that mostly misses is marked even if it always has, which is no finding.
function hitShare(share) {
  if (share == null) return null;
  return h("span.hits.value", { class: share < 0.5 ? "warn" : null }, meter(share), percent(share));
}

// `oddness` chooses the rank that stands for all in a run's table: the first with the highest.
const KINDS = [
  {
    field: "loops",
    title: "Loops",
    oddness: (loop) => Math.floor(4 * (loop.data_wait_share ?? 0)),
    columns: [
      ["Steps", (loop) => count(loop.steps)],
      ["Epochs", (loop) => count(loop.epochs)],
      ["Steps/s", (loop) => number(loop.steps_per_second)],
      ["Samples/s", (loop) => number(loop.samples_per_second)],
      ["Tokens/s", (loop) => number(loop.tokens_per_second)],
      ["Step time", (loop) => duration(loop.step_seconds)],
      ["Data wait", (loop) => percent(loop.data_wait_share)],
    ],
  },
  {
    field: "scalars",
    title: "Logged values",
    oddness: (scalar) => scalar.nonfinite,
    columns: [
      ["Latest", ({ value, nonfinite }) => number(value, 4) ?? (nonfinite ? "not finite" : null)],
      ["NaN or infinite", ({ nonfinite }) => (nonfinite ? h("span.bad.value", null, count(nonfinite)) : null)],
    ],
  },
  {
    field: "pools",
    title: "Pools",
    oddness: (pool) => Math.floor(20 * (1 - (pool.recent_hit_share ?? 1))),
    columns: [
      ["Recent hits", (pool) => hitShare(pool.recent_hit_share)],
      ["All hits", (pool) => percent(pool.hit_share)],
      ["Misses", (pool) => count(pool.misses)],
      ["Memory", (pool) => bytes(pool.memory_bytes)],
      ["Peak", (pool) => bytes(pool.peak_memory_bytes)],
      ["Retries", (pool) => count(pool.retries)],
      ["Out of memory", (pool) => count(pool.out_of_memory_errors)],
    ],
  },
  {
    field: "gc",
    title: "Garbage collection",
    columns: [
      ["Cycles", (gc) => count(gc.cycles)],
      ["Tensors", (gc) => count(gc.tensors)],
      ["Last collected", (gc) => percent(gc.collected_share)],
      ["Freed", (gc) => bytes(gc.freed_bytes)],
      ["Paused", (gc) => duration(gc.pause_seconds)],
    ],
  },
  {
    field: "optimizations",
    title: "Graph optimisation",
    columns: [
      ["Runs", (pass) => count(pass.runs)],
      ["Nodes", (pass) => change(count, pass.nodes_before, pass.nodes_after)],
      ["Memory", (pass) => change(bytes, pass.memory_before_bytes, pass.memory_after_bytes)],
      ["Compute saved", (pass) => percent(pass.compute_reduction)],
      ["Fused", (pass) => count(pass.fused_chains)],
    ],
  },
  {
    field: "freezings",
    title: "Graph freezing",
    columns: [
      ["Runs", (pass) => count(pass.runs)],
      ["Nodes", (pass) => change(count, pass.nodes_before, pass.nodes_after)],
      ["Saved", (pass) => bytes(pass.memory_savings_bytes)],
      ["Folded", (pass) => count(pass.constants_folded)],
      ["Training ops", (pass) => count(pass.training_ops_removed)],
      ["Dead nodes", (pass) => count(pass.dead_nodes_removed)],
    ],
  },
];

// A table for each kind that these ranks report, with a row for every name.
function reports(ranks, run) {
  const sections = KINDS.map(({ field, title, columns, oddness = () => 0 }) => {
    const rows = new Map();
    for (const rank of ranks) {
      for (const item of rank[field]) {
        const id = JSON.stringify([item.name, item.key]);
        const row = { ...item, id, rank: rank.rank };
        if (!rows.has(id) || oddness(row) > oddness(rows.get(id))) rows.set(id, row);
      }
    }
    const all = [
      ["Name", (row) => [named(row.name), row.key != null && [" · ", named(row.key)]], "name"],
      ...columns,
      ["On rank", (row) => (ranks.length > 1 ? named(row.rank) : null)],
    ];
    const wrap = (row, cells) => {
      const isBlamed = ({ cause, rank, name }) =>
        field === "pools" && cause === "pool_miss_spike" && name === row.name && (rank ?? row.rank) === row.rank;
      return h("tr", { key: row.id, class: run.findings.some(isBlamed) ? "warn" : null }, cells);
    };
    const content = table(title, all, [...rows.values()], wrap);
    return rows.size > 0 && h("section", { key: field }, h("h3", null, title), content);
  });
  return sections.some(Boolean) && h("div.reports", null, sections);
}
