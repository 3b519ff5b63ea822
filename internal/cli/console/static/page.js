// @ts-check
// Comforts that a page works without: ticking all boxes at once, coming back to the same place
// after a decision, and searching the audit trail further back by itself.

const enoughEvents = 50;

function offerTickAll() {
  for (const all of /** @type {NodeListOf<HTMLInputElement>} */ (document.querySelectorAll("[data-ticks]"))) {
    all.closest("label")?.removeAttribute("hidden");
    all.addEventListener("change", () => {
      for (const box of /** @type {NodeListOf<HTMLInputElement>} */ (document.querySelectorAll(`[type=checkbox][name=${all.dataset.ticks}]`))) {
        // Not a card that is out of date, nor one that came too late to be seen.
        box.checked = all.checked && !box.closest(".stale, [inert]");
      }
    });
  }
}

/** Returns the labels of the tick boxes from the row or card with the focus onwards. */
function ticksOnwards() {
  const row = document.activeElement?.closest("article, tr");
  const boxes = [...document.querySelectorAll("[type=checkbox][name=item]")];
  return boxes.filter((box) => row && row.compareDocumentPosition(box) & Node.DOCUMENT_POSITION_FOLLOWING).map((box) => box.ariaLabel);
}

// The console marks a place by its number on the page, which arrivals shift, and knows nothing of a review that was cancelled.
function keepPlace() {
  const key = `place ${document.body.dataset.here}`;
  document.addEventListener("submit", (event) => {
    if (!(event.target instanceof HTMLFormElement) || event.target.method !== "post") return;
    sessionStorage.setItem(key, JSON.stringify({ top: scrollY, focused: document.activeElement?.ariaLabel, onwards: ticksOnwards() }));
  });
  const place = JSON.parse(sessionStorage.getItem(key) ?? "null");
  sessionStorage.removeItem(key);
  const outcome = document.getElementById("outcome");
  const controls = new Map([...document.querySelectorAll("main [aria-label]")].map((control) => [control.ariaLabel, control]));
  // After a decision no button gets the focus, since a key that is held down would press it.
  const label = [outcome ? null : place?.focused, ...(place?.onwards ?? [])].find((label) => controls.has(label));
  const target = /** @type {HTMLElement | null} */ (controls.get(label) ?? document.querySelector("[autofocus]"));
  target?.focus({ preventScroll: true });
  if (place) scrollTo(0, place.top);
  target?.scrollIntoView({ block: "nearest" });
  outcome?.addEventListener("click", (event) => {
    if (!(event.target instanceof Element) || event.target.id !== "dismiss") return;
    event.preventDefault();
    history.replaceState(null, "", document.body.dataset.here);
    outcome.remove();
    target?.focus({ preventScroll: true });
  });
}

// Each page of the trail costs the authority little, and may therefore find little.
async function searchFurther() {
  const rows = document.querySelector("#trail tbody");
  for (let older; rows && rows.children.length < enoughEvents && (older = document.getElementById("older")); ) {
    const reply = await fetch(older.getAttribute("href") ?? "");
    const next = new DOMParser().parseFromString(await reply.text(), "text/html");
    const further = next.getElementById("further");
    if (!further) return;
    rows.append(...next.querySelectorAll("#trail tbody tr"));
    document.getElementById("further")?.replaceWith(further);
  }
}

offerTickAll();
document.addEventListener("replaced", offerTickAll);
keepPlace();
await searchFurther();
