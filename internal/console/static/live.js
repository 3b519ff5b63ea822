// @ts-check
// Keeps a page up to date without moving anything that can be decided: a card
// never changes or leaves, and a new one goes to the end.

const settleMilliseconds = 1500;
const mostCards = 200;

/** @param {number} milliseconds */
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * Keeps a click that was already on its way from landing on something new.
 * @param {HTMLElement} element
 */
function settle(element) {
  element.inert = true;
  pause(settleMilliseconds).then(() => (element.inert = false));
  return element;
}

/** @param {Document} fresh */
function updateCards(fresh) {
  const cards = document.getElementById("cards");
  if (!cards) return;
  for (const card of cards.children) {
    card.classList.toggle("stale", !fresh.getElementById(card.id));
  }
  const arrived = [...fresh.querySelectorAll("article")].filter((card) => !document.getElementById(card.id));
  if (arrived.length === 0 || cards.children.length >= mostCards) return;
  cards.append(...arrived.map(settle));
  document.getElementById("news")?.replaceChildren(`${arrived.length} added at the end, making ${cards.children.length}.`);
}

/**
 * Replaces the parts that hold no decision, and reports whether one was in use and must wait.
 * @param {Document} fresh
 */
function updateParts(fresh) {
  let postponed = false;
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    if (!next || next.innerHTML === part.innerHTML) continue;
    if (part.matches(":focus-within, :has(a:hover)") || getSelection()?.containsNode(part, true)) {
      postponed = true;
    } else {
      part.replaceChildren(...next.cloneNode(true).childNodes);
    }
  }
  return postponed;
}

/** @param {Element} dot */
function showConnection(dot) {
  const connection = document.getElementById("connection");
  if (connection?.textContent !== dot.textContent) connection?.replaceChildren(dot);
}

/** Returns the page as it is now, or null if there is nothing to merge. */
async function fetchPage() {
  const reply = await fetch(location.href);
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  const dot = fresh.querySelector("#connection > *");
  const main = fresh.querySelector("main");
  if (!dot || !main || !fresh.body.dataset.changes) throw new Error("the session has ended");
  showConnection(dot);
  document.body.dataset.changes = fresh.body.dataset.changes;
  if (!reply.ok) return null;
  if (document.getElementById("problem")) {
    document.title = fresh.title;
    document.querySelector("main")?.replaceWith(settle(main));
    return null;
  }
  return fresh;
}

/** A hidden tab gives up its connection, since a browser opens only six to one server. */
async function awaitChange() {
  while (document.hidden) await pause(500);
  const hiding = new AbortController();
  document.addEventListener("visibilitychange", () => hiding.abort(), { signal: hiding.signal });
  try {
    await fetch(document.body.dataset.changes ?? "", { signal: hiding.signal });
  } catch (error) {
    if (!hiding.signal.aborted) throw error;
  } finally {
    hiding.abort();
  }
}

let retry = 0;
for (;;) {
  let rest = 1000;
  try {
    await awaitChange();
    const start = performance.now();
    const fresh = await fetchPage();
    if (fresh) {
      clearInterval(retry);
      updateCards(fresh);
      if (updateParts(fresh)) retry = setInterval(() => updateParts(fresh) || clearInterval(retry), 500);
    }
    // A page that is costly for the authority is asked for less often.
    rest = Math.min(Math.max(rest, 10 * (performance.now() - start)), 30000);
  } catch {
    showConnection(Object.assign(document.createElement("span"), { className: "dot bad", textContent: "No console" }));
    // A tunnel may come back.
    rest = 5000;
    document.body.dataset.changes = "changes";
  }
  await pause(rest);
}
