// @ts-check
// Keeps a page true. Once a second it asks the console whether anything has changed. Tables and
// figures are then patched in place, but nothing that can be decided moves: a card never changes
// or leaves, and a new one goes to the end. Without an answer, the page withdraws its claims.

const pollMilliseconds = 1000;
// A page that has had no answer for so long is out of date, whatever it is still waiting for.
const patienceMilliseconds = 6000;
// The console gives the authority 30 seconds for a page.
const pageMilliseconds = 35000;
// Some things change unannounced, such as when a frontend was last seen.
const renewMilliseconds = 60000;
const inertMilliseconds = 1500;
const mostCards = 200;

let edition = document.body.dataset.edition;
let heardAt = Date.now();
let fetchedAt = Date.now();
let restUntil = 0;

/** @param {number} milliseconds */
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * Keeps a click that was already on its way from landing on something new.
 * @param {HTMLElement} element
 */
function deferClicks(element) {
  element.inert = true;
  pause(inertMilliseconds).then(() => (element.inert = false));
  return element;
}

/**
 * Returns the digests of those cards whose hosts have changed.
 * @param {Element[]} cards
 */
async function askChanged(cards) {
  if (cards.length === 0) return [];
  const body = new URLSearchParams({ token: document.body.dataset.token ?? "" });
  cards.forEach((card) => body.append("item", card.getAttribute("data-item") ?? ""));
  const reply = await fetch("changed", { method: "POST", body, signal: AbortSignal.timeout(patienceMilliseconds) });
  if (!reply.ok) throw new Error(await reply.text());
  return (await reply.text()).split("\n");
}

/** @param {Document} fresh */
async function updateCards(fresh) {
  const cards = document.getElementById("cards");
  if (!cards) return;
  // A card that is missing from the fresh page may only have moved to another.
  const changed = await askChanged([...cards.children].filter((card) => !fresh.getElementById(card.id)));
  for (const card of cards.children) {
    card.classList.toggle("stale", changed.includes(card.id.replace("card-", "")));
  }
  const arrived = [...fresh.querySelectorAll("article")].filter((card) => !document.getElementById(card.id));
  if (arrived.length === 0 || cards.children.length >= mostCards) return;
  cards.append(...arrived.map(deferClicks));
  document.getElementById("news")?.replaceChildren(`${arrived.length} added at the end, making ${cards.children.length}.`);
}

/**
 * Makes shown like next by changing only what differs, so that a selection, the focus and the
 * scroll position survive.
 * @param {ChildNode} shown
 * @param {Node} next
 */
function patch(shown, next) {
  if (shown.isEqualNode(next)) return;
  if (!(shown instanceof Element && next instanceof Element) || shown.nodeName !== next.nodeName) {
    shown.replaceWith(next.cloneNode(true));
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (name === "open") continue; // That is the reader's to change.
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const children = [...shown.childNodes];
  next.childNodes.forEach((child, i) => (children[i] ? patch(children[i], child) : shown.append(child.cloneNode(true))));
  children.slice(next.childNodes.length).forEach((child) => child.remove());
}

/**
 * Updates the parts that hold no decision.
 * @param {Document} fresh
 */
function updateParts(fresh) {
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    const [focused, ticked] = [part.querySelector(":focus"), [...part.querySelectorAll(":checked")].map((box) => box.id)];
    const [id, href] = [focused?.id, focused?.getAttribute("href")];
    if (next) patch(part, next);
    // The ticks and the focus follow a host whose row has moved.
    part.querySelectorAll("input").forEach((box) => (box.checked = ticked.includes(box.id)));
    const target = id ? document.getElementById(id) : [...part.querySelectorAll("a")].find((link) => href && link.getAttribute("href") === href);
    target?.focus({ preventScroll: true });
  }
}

/**
 * Withdraws what the page says about the present, which is marked data-now, and greys the rest.
 * @param {string} label is for the masthead.
 * @param {string} cause
 */
function showOutdated(label, cause) {
  edition = "";
  document.body.classList.add("outdated");
  document.querySelectorAll("[data-now]").forEach((claim) => say(claim, "Unknown"));
  const dot = document.querySelector("#connection > *");
  dot?.setAttribute("class", "dot bad");
  say(dot, label);
  const time = new Date(fetchedAt).toISOString().slice(0, 19).replace("T", " ");
  // A page that is itself about a problem has no figures.
  if (!document.getElementById("problem")) say(document.getElementById("outdated"), `This page is from ${time} UTC and may be out of date. ${cause}`);
}

/**
 * Leaves the same text alone, which a screen reader would otherwise read out again.
 * @param {Element | null} element
 * @param {string} text
 */
function say(element, text) {
  if (element && element.textContent !== text) element.textContent = text;
}

async function refresh() {
  const start = Date.now();
  const reply = await fetch(location.href, { signal: AbortSignal.timeout(pageMilliseconds) });
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  // A page that is costly for the authority is asked for less often.
  restUntil = Date.now() + Math.min(2 * (Date.now() - start), 5000);
  const main = fresh.querySelector("main");
  // Only a page that has just been loaded takes the focus.
  fresh.querySelectorAll("[autofocus]").forEach((element) => element.removeAttribute("autofocus"));
  if (!reply.ok || !main) {
    showOutdated("Out of date", fresh.querySelector("#problem p")?.textContent ?? "It could not be made again.");
    return;
  }
  await updateCards(fresh);
  edition = fresh.body.dataset.edition;
  heardAt = fetchedAt = Date.now();
  if (document.getElementById("problem")) {
    document.title = fresh.title;
    document.querySelector("main")?.replaceWith(deferClicks(main));
    document.dispatchEvent(new Event("replaced"));
  }
  updateParts(fresh);
  document.body.classList.remove("outdated");
  say(document.getElementById("outdated"), "");
}

async function poll() {
  const reply = await fetch("edition", { signal: AbortSignal.timeout(patienceMilliseconds) });
  const text = await reply.text();
  if (reply.status === 503) {
    const [label, ...cause] = text.trim().split("\n");
    restUntil = 0;
    return showOutdated(label, cause.join(" "));
  }
  if (!reply.ok) return showOutdated("Signed out", "The session has ended: open the link that fleetpki console printed last.");
  heardAt = Date.now();
  if ((text !== edition || heardAt - fetchedAt > renewMilliseconds) && heardAt >= restUntil) await refresh();
}

// This also covers a tab that was hidden and a machine that slept, neither of which has asked.
setInterval(() => {
  if (Date.now() - heardAt > patienceMilliseconds && !document.body.classList.contains("outdated")) {
    showOutdated("No answer", "It is waiting for the console and the authority.");
  }
}, 250);

for (;;) {
  await pause(pollMilliseconds);
  if (document.hidden) continue;
  await poll().catch(() => showOutdated("No console", "The command fleetpki console has ended or hangs, or its tunnel is down."));
}
