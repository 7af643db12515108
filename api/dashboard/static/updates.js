// Keeps an open page current, and says when it cannot. rendering.py is the other half.
"use strict";

const PULSE_SECONDS = 5;
const RETRY_SECONDS = 2;
const PATIENCE_SECONDS = 10;
// The visitor's to change, not the server's.
const LEFT_ALONE = new Set(["open", "tabindex", "aria-busy"]);
const AGO = new Intl.RelativeTimeFormat("en", { style: "short" });

function parse(markup) {
  const page = new DOMParser().parseFromString(markup, "text/html");
  showTimes(page);
  return page;
}

function showTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    const minutes = Math.floor((Date.now() - at) / 60000);
    const [count, unit] = minutes < 60 ? [minutes, "minute"] : minutes < 2880 ? [minutes / 60, "hour"] : [minutes / 1440, "day"];
    const ago = minutes < 1 ? "just now" : AGO.format(-Math.floor(count), unit);
    // Lists are brief. The page that a row leads to has the exact time, for those without a mouse.
    const text = time.closest(".facts, [data-exact]") ? `${at.toLocaleString()} (${ago})` : ago;
    if (time.textContent !== text) {
      time.textContent = text;
      time.title = at.toLocaleString();
    }
  }
}

// Changes `old` in place, so that focus, selections, scrolling and what has been typed all stay.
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
    const twin = keyOf(child) ? keyed.get(keyOf(child)) : next && !keyOf(next) ? next : null;
    if (twin?.nodeName !== child.nodeName || !(twin === next || next?.compareDocumentPosition(twin) & Node.DOCUMENT_POSITION_FOLLOWING)) {
      old.insertBefore(child, next);
      continue;
    }
    while (next !== twin) next = dropped(next);
    morph(twin, child);
    next = twin.nextSibling;
  }
  while (next) next = dropped(next);
}

function dropped(node) {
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

function tell(message, link) {
  const banner = document.getElementById("connection");
  if (!message) return banner.replaceChildren();
  if (banner.textContent.startsWith(message)) return;
  const line = Object.assign(document.createElement("p"), { className: "warn", textContent: `${message} ` });
  if (link) line.append(Object.assign(document.createElement("a"), link));
  banner.replaceChildren(line);
}

// Gives the seconds until the next time.
async function refresh() {
  const isLive = document.querySelector("main").dataset.updates === "page";
  const held = [...document.querySelectorAll("[data-region]")].map(({ dataset }) => `${dataset.region}=${dataset.version}`);
  const response = await fetch(isLive ? location.href : "/pulse", {
    // Never empty, which a proxy would drop.
    headers: { "Farm-Regions": ["held", ...held].join(" ") },
    cache: "no-store",
    signal: AbortSignal.timeout(PATIENCE_SECONDS * 1000),
  });
  if (response.status === 401) {
    const href = `/sign-in?${new URLSearchParams({ next: location.pathname + location.search })}`;
    tell("You are signed out, so this page is out of date.", { href, textContent: "Sign in" });
    return PULSE_SECONDS;
  }
  if (!response.ok) {
    const reason = parse(await response.text()).getElementById("reason");
    if (!reason) throw new Error("a proxy has answered");
    tell(`This page is out of date. ${reason.textContent}`);
    return RETRY_SECONDS;
  }
  const update = isLive ? await response.json() : { wait: PULSE_SECONDS };
  apply(update);
  tell();
  return update.wait;
}

function whenVisible() {
  return document.hidden && new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

async function follow() {
  showTimes(document);
  let seconds = PULSE_SECONDS;
  for (let round = 1; document.querySelector("main").dataset.updates !== "none"; round++) {
    // Sooner at first, for a small job that has just been submitted.
    await new Promise((resolve) => setTimeout(resolve, Math.min(seconds, 0.5 * round) * 1000));
    await whenVisible();
    seconds = await refresh().catch(() => {
      tell("The connection to the farm is lost, so this page is out of date. Trying again…");
      return RETRY_SECONDS;
    });
    showTimes(document);
  }
}

follow();
