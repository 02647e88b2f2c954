// Views describe elements with `h`, and `patch` changes the document only where it differs. That
// keeps scroll, focus and selection. A string can only become a text node, never markup.

const SVG_TAGS = new Set(["svg", "path"]);

// `selector` is a tag with classes, such as "td.number". Children that are null or false are left out.
function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { key = selector, ...rest } = attributes ?? {};
  rest.class = [...classes, rest.class].filter(Boolean).join(" ") || null;
  return { tag, key, attributes: rest, children };
}

function patch(parent, ...children) {
  const seen = new Map();
  const wanted = new Map();
  for (const child of children.flat(Infinity)) {
    if (child == null || child === false) continue;
    const key = JSON.stringify([child.tag, child.key]);
    seen.set(key, (seen.get(key) ?? 0) + 1);
    wanted.set(key + seen.get(key), child);
  }
  const existing = new Map();
  for (const node of [...parent.childNodes]) {
    if (wanted.has(node.identity)) existing.set(node.identity, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [identity, child] of wanted) {
    const node = existing.get(identity) ?? Object.assign(create(child), { identity });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (child.tag) patchElement(node, child);
    else patchText(node, String(child));
  }
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  if (SVG_TAGS.has(tag)) return document.createElementNS("http://www.w3.org/2000/svg", tag);
  return document.createElement(tag);
}

function patchElement(node, { attributes, children }) {
  const before = node.patched ?? {};
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name] ?? null;
    if (name.startsWith("on")) node[name] = value;
    else if (value === (before[name] ?? null)) continue;
    else if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  node.patched = attributes;
  patch(node, children);
}

// Replaces only the words that changed, so that a selected sentence stays selected as its numbers run.
function patchText(node, text) {
  if (node.data === text) return;
  const [before, after] = [node.data, text].map((words) => words.split(" "));
  if (before.length !== after.length) {
    node.data = text;
    return;
  }
  let offset = 0;
  after.forEach((word, index) => {
    if (word !== before[index]) node.replaceData(offset, before[index].length, word);
    offset += word.length + 1;
  });
}
