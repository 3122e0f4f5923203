// Draws the page by changing only the nodes that differ, so that focus and selection outlast a
// refresh. Strings become text nodes and are never parsed as HTML.

export const $ = (id) => document.getElementById(id);

/** Describes an element. A `key` among `props` identifies it among siblings that may move. */
export const h = (tag, props, ...children) => ({ tag, props, children });

const drawn = new WeakMap(); // node -> its identity among its siblings, and its last props

/** Makes the children of `parent` match `children`. Null, undefined and false are left out. */
export function render(parent, ...children) {
  const unused = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.id ?? node, node]));
  const nodes = children.flat(Infinity).flatMap((child, index) => {
    if (child == null || child === false) return [];
    const id = JSON.stringify([child.tag, child.props?.key ?? index]);
    const node = unused.get(id) ?? (child.tag ? document.createElement(child.tag) : new Text());
    unused.delete(id);
    if (child.tag) updateElement(node, child);
    else updateText(node, String(child));
    drawn.set(node, { id, props: child.props });
    return [node];
  });
  for (const node of unused.values()) node.remove();
  arrange(parent, nodes);
}

function updateElement(element, { props, children }) {
  const before = drawn.get(element)?.props ?? {};
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    // The user changes `checked` too, so it is compared with the element itself.
    if (name === "checked" || name.startsWith("on")) element[name] = value ?? null;
    else if (name === "key" || value === before[name]) continue;
    else if (value == null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
  }
  render(element, children);
}

function updateText(node, text) {
  if (text === node.data) return;
  // Appending keeps a selection inside an answer that is still streaming.
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

/** Moving a node drops its focus and selection, so its siblings are moved around it instead. */
function arrange(parent, nodes) {
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || (node.parentNode === parent && isInUse(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const isInUse = (node) => node.contains(document.activeElement) || getSelection().containsNode(node, true);
