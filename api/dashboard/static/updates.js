// Keeps an open page up to date by polling its own URL, and shows a banner when it cannot. The server's half, and the
// format of an update, are in rendering.py.
"use strict";

const PULSE_SECONDS = 5;
const RETRY_SECONDS = 2;
const TIMEOUT_SECONDS = 10;
// An update leaves these attributes alone, since the visitor's own actions set them.
const LEFT_ALONE = new Set(["open", "tabindex", "aria-busy"]);
const AGO = new Intl.RelativeTimeFormat("en", { style: "short" });

function parse(markup) {
  const page = new DOMParser().parseFromString(markup, "text/html");
  showTimes(page);
  return page;
}

// Writes each <time> as "5 min. ago", in the visitor's own time zone.
function showTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    const minutes = Math.floor((Date.now() - at) / 60000);
    const [count, unit] = minutes < 60 ? [minutes, "minute"] : minutes < 2880 ? [minutes / 60, "hour"] : [minutes / 1440, "day"];
    const ago = minutes < 1 ? "just now" : AGO.format(-Math.floor(count), unit);
    // Lists show only the relative time. Detail pages add the exact one, since a tooltip needs a mouse.
    const text = time.closest(".facts, [data-exact]") ? `${at.toLocaleString()} (${ago})` : ago;
    if (time.textContent !== text) {
      time.textContent = text;
      time.title = at.toLocaleString();
    }
  }
}

// Changes `old` in place to equal `fresh`, so that focus, selections, scrolling and typed text all survive. Children
// are matched by data-key or data-region if they have one, and otherwise by position.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.isEqualNode(fresh) || old.matches("[data-error]")) return;
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name) && !LEFT_ALONE.has(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && !LEFT_ALONE.has(name)) old.setAttribute(name, value);
  }
  const keyOf = (node) => node.dataset?.key ?? node.dataset?.region;
  const keyed = new Map([...old.children].filter(keyOf).map((child) => [keyOf(child), child]));
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = keyOf(child) ? keyed.get(keyOf(child)) : next && !keyOf(next) ? next : null;
    // Old nodes are never moved, since that would lose their focus. So a match that is not `next` or after it is not
    // used.
    if (match?.nodeName !== child.nodeName || !(match === next || next?.compareDocumentPosition(match) & Node.DOCUMENT_POSITION_FOLLOWING)) {
      old.insertBefore(child, next);
      continue;
    }
    while (next !== match) next = removeAndAdvance(next);
    morph(match, child);
    next = match.nextSibling;
  }
  while (next) next = removeAndAdvance(next);
}

function removeAndAdvance(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function apply(update) {
  const main = document.querySelector("main");
  if (update.page) {
    const page = parse(update.page);
    document.title = page.title;
    morph(document.querySelector("header"), page.querySelector("header"));
    morph(main, page.querySelector("main"));
  }
  for (const fresh of update.regions?.length ? [...parse(update.regions.join("")).body.children] : []) {
    morph(main.querySelector(`[data-region="${fresh.dataset.region}"]`), fresh);
  }
  document.dispatchEvent(new Event("updated"));
}

function showBanner(message, link) {
  const banner = document.getElementById("connection");
  if (!message) return banner.replaceChildren();
  if (banner.textContent.startsWith(message)) return;
  const line = Object.assign(document.createElement("p"), { className: "warn", textContent: `${message} ` });
  if (link) line.append(Object.assign(document.createElement("a"), link));
  banner.replaceChildren(line);
}

// Fetches and applies one update. Returns the seconds to wait before the next.
async function refresh() {
  const isLive = document.querySelector("main").dataset.updates === "page";
  const held = [...document.querySelectorAll("[data-region]")].map(({ dataset }) => `${dataset.region}=${dataset.version}`);
  const response = await fetch(isLive ? location.href : "/pulse", {
    // The leading word keeps the header from being empty, since a proxy would then drop it.
    headers: { "Farm-Regions": ["held", ...held].join(" ") },
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_SECONDS * 1000),
  });
  if (response.status === 401) {
    const href = `/sign-in?${new URLSearchParams({ next: location.pathname + location.search })}`;
    showBanner("You are signed out, so this page is out of date.", { href, textContent: "Sign in" });
    return PULSE_SECONDS;
  }
  if (!response.ok) {
    const reason = parse(await response.text()).getElementById("reason");
    if (!reason) throw new Error("a proxy has answered");
    showBanner(`This page is out of date. ${reason.textContent}`);
    return RETRY_SECONDS;
  }
  const update = isLive ? await response.json() : { wait: PULSE_SECONDS };
  apply(update);
  showBanner();
  return update.wait;
}

function whenVisible() {
  return document.hidden && new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

async function follow() {
  showTimes(document);
  let seconds = PULSE_SECONDS;
  for (let round = 1; document.querySelector("main").dataset.updates !== "none"; round++) {
    // The first polls come sooner, since a small job that was just submitted ends within moments.
    await new Promise((resolve) => setTimeout(resolve, Math.min(seconds, 0.5 * round) * 1000));
    await whenVisible();
    seconds = await refresh().catch(() => {
      showBanner("The connection to the farm is lost, so this page is out of date. Trying again…");
      return RETRY_SECONDS;
    });
    showTimes(document);
  }
}

follow();
