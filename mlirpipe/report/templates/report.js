// A link may point into a kernel or a file that is folded away.
function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!target) return;
  target.closest("details")?.setAttribute("open", "");
  target.scrollIntoView({ block: target.matches("tr") ? "center" : "start" });
}

function selectTab(tab) {
  const panels = tab.closest(".body").querySelectorAll("[role=tabpanel]");
  [...tab.parentElement.children].forEach((other, position) => {
    other.setAttribute("aria-selected", other === tab);
    panels[position].hidden = other !== tab;
  });
}

function foldModules(open) {
  for (const module of document.querySelectorAll("#modules details details")) module.open = open;
}

document.addEventListener("click", ({ target }) => {
  const link = target.closest("a");
  if (link) reveal(link.getAttribute("href"));
  if (target.matches("[role=tab]")) selectTab(target);
  if (target.matches("[data-open]")) foldModules(target.dataset.open === "true");
});
window.addEventListener("hashchange", () => reveal(location.hash));
reveal(location.hash);
