// Polls the page, patches its [data-live] elements, and shows a banner while the server is unreachable.

const POLL_INTERVAL_MS = 2000, REQUEST_TIMEOUT_MS = 30000;
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });

export const getElement = (id) => document.getElementById(id);

// Includes the page's own query. The base omits credentials, as fetch() rejects a URL that has them.
function buildUrl(path, parameters = {}) {
  const url = new URL(path + location.search, location.origin + location.pathname);
  for (const [name, value] of Object.entries(parameters)) url.searchParams.set(name, value);
  return url;
}

// An HTTP error has a `status`; a network error has none.
export async function fetchData(path, parameters, signal) {
  const response = await fetch(buildUrl(path, parameters), { signal });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response;
}

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Reuses the existing nodes, which preserves checkboxes, focus and text selection.
// Children are matched by id, and otherwise by node name in document order.
function patchNode(current, target) {
  if (current.isEqualNode(target)) return;
  if (!(current instanceof Element)) {
    current.nodeValue = target.nodeValue;
    return;
  }
  for (const name of current.getAttributeNames()) if (!target.hasAttribute(name)) current.removeAttribute(name);
  for (const { name, value } of target.attributes) if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  const getKey = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const unmatched = Map.groupBy(current.childNodes, getKey);
  const children = [...target.childNodes].map((child) => {
    const match = unmatched.get(getKey(child))?.shift();
    if (match) patchNode(match, child);
    return match ?? child;
  });
  for (const node of [...unmatched.values()].flat()) node.remove();
  children.forEach((child, index) => {
    if (current.childNodes[index] !== child) current.insertBefore(child, current.childNodes[index] ?? null);
  });
}

function formatTimes(page) {
  for (const time of page.querySelectorAll("time")) time.textContent = TIME_FORMAT.format(time.dataset.unix * 1000);
}

async function refreshPage() {
  const response = await fetch(buildUrl(""), { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.body.dataset.page) throw new Error("the response is not a dashboard page");
  const targets = [...page.querySelectorAll("[data-live]")];
  if (page.body.dataset.page !== document.body.dataset.page || !targets.every(({ id }) => getElement(id))) return location.reload();
  formatTimes(page);
  document.title = page.title;
  for (const target of targets) patchNode(getElement(target.id), target);
  document.dispatchEvent(new Event("refreshed"));
}

async function pollServer() {
  if (!document.hidden) getElement("offline").hidden = await refreshPage().then(() => true, () => false);
  setTimeout(pollServer, POLL_INTERVAL_MS);
}

formatTimes(document);
setTimeout(pollServer, POLL_INTERVAL_MS);
