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

function keepPlace() {
  const key = `scroll ${document.body.dataset.here}`;
  document.addEventListener("submit", () => sessionStorage.setItem(key, String(scrollY)));
  const outcome = document.getElementById("outcome");
  if (!outcome) return;
  const target = /** @type {HTMLElement | null} */ (document.querySelector("[autofocus]"));
  target?.focus({ preventScroll: true });
  scrollTo(0, Number(sessionStorage.getItem(key) ?? scrollY));
  target?.scrollIntoView({ block: "nearest" });
  outcome.addEventListener("click", (event) => {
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
