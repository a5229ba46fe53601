// Morphing changes only what differs, so focus, selection, scrolling and typed text all stay.

export const KEY_FIELD = "idempotency_key";
const MOST_APPENDED = 2000;
/** The browser or a script sets these, so their absence from the server's page means nothing. */
const LOCAL_ATTRIBUTES = ["open", "aria-busy"];

/** Makes `element` like `fresh`, whose nodes it may take. */
export function morph(element, fresh) {
  const focused = document.activeElement;
  const holders = [];
  for (let each = focused; element.contains(each); each = each.parentElement) holders.push(each);
  update(element, fresh);
  if (holders.length && document.activeElement !== focused) {
    const nearest = holders.find((each) => each.isConnected);
    if (nearest !== focused && !nearest.hasAttribute("tabindex")) nearest.tabIndex = -1;
    nearest.focus({ preventScroll: true });
  }
}

function update(element, fresh) {
  for (const { name } of [...element.attributes]) {
    const local = LOCAL_ATTRIBUTES.includes(name) || name === "tabindex";
    if (!local && !fresh.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    const local = LOCAL_ATTRIBUTES.includes(name);
    if (!local && element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
  if (element.getAttribute("data-live") === "append") append(element, fresh);
  else updateChildren(element, fresh);
}

function updateChildren(parent, fresh) {
  const old = Map.groupBy(parent.children, identity);
  const wanted = [...fresh.childNodes].map((node) => {
    const match = node instanceof Element ? old.get(identity(node))?.shift() : undefined;
    return [node, match];
  });
  for (const unmatched of [...old.values()].flat()) unmatched.remove();

  let cursor = parent.firstChild;
  const dropCursor = () => {
    const dropped = cursor;
    cursor = cursor.nextSibling;
    dropped.remove();
  };
  for (const [node, match] of wanted) {
    if (node instanceof Text && cursor instanceof Text) {
      if (cursor.data !== node.data) cursor.data = node.data;
      cursor = cursor.nextSibling;
      continue;
    }
    while (match && cursor && !(cursor instanceof Element)) dropCursor();
    if (match && match === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(match ?? node, cursor);
    if (match && !match.matches(`[data-conversation], [name=${KEY_FIELD}]`)) update(match, node);
  }
  while (cursor) dropCursor();
}

/** Only elements of one identity are morphed into each other, so no control changes its meaning. */
function identity(element) {
  // A form's fields hide its properties of the same name, so attributes are read.
  const read = (name) => element.getAttribute(name) ?? "";
  const tag = element.tagName;
  if (read("id")) return `${tag}#${read("id")}`;
  if (tag === "FORM") {
    const fixed = element.querySelectorAll(`[type=hidden]:not([name=${KEY_FIELD}])`);
    return JSON.stringify([read("action"), ...[...fixed].map((each) => each.value)]);
  }
  if (tag === "TR") return `TR ${element.querySelector("th")?.textContent}`;
  return `${tag} ${read("name")} ${read("href")} ${element.classList[0]}`;
}

function append(list, fresh) {
  const atEnd = list.scrollTop + list.clientHeight >= list.scrollHeight - 8;
  list.append(...[...fresh.children].filter((each) => !document.getElementById(each.id)));
  while (list.childElementCount > MOST_APPENDED) list.firstElementChild.remove();
  if (atEnd) list.scrollTop = list.scrollHeight;
}
