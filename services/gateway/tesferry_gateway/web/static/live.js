// Keeps a page up to date: fetches it again, and swaps in each [data-live] part that has changed.

const refreshSeconds = (page) => Number(page.querySelector("main").dataset.refreshSeconds);
const isAtEnd = (box) => box.scrollTop + box.clientHeight >= box.scrollHeight - 4;

// A log follows its end until the reader scrolls up. Selected text and a focused link stay put.
function swap(part, fresh) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(part, true);
  if (part.isEqualNode(fresh) || isSelected || part.querySelector("a:focus-visible")) return;
  const places = new Map();
  for (const box of part.querySelectorAll(".log, .scrolls")) {
    if (!box.matches(".log") || !isAtEnd(box)) places.set(box.id, box.scrollTop);
  }
  part.replaceWith(fresh);
  for (const box of fresh.querySelectorAll(".log, .scrolls")) {
    box.scrollTop = places.get(box.id) ?? (box.matches(".log") ? box.scrollHeight : 0);
  }
}

// Returns the seconds until the next refresh, or 0 if the page is final.
async function refresh() {
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.querySelector("[data-live]")) location.reload(); // The session has ended.
  for (const part of document.querySelectorAll("[data-live]")) {
    swap(part, page.getElementById(part.id) ?? part);
  }
  return refreshSeconds(page);
}

addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

for (const log of document.querySelectorAll(".log")) log.scrollTop = log.scrollHeight;

for (let seconds = refreshSeconds(document); seconds; ) {
  await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
  if (document.hidden) continue;
  const stale = document.getElementById("stale");
  try {
    seconds = await refresh();
    stale.hidden = true;
  } catch {
    stale.hidden = false;
  }
}
