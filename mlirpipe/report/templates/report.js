// A link may point into a module, a kernel or a file that is folded away. Only the browser scrolls
// to it, so that Back returns to where the link was.
function unfold(hash) {
  const target = document.getElementById(hash.slice(1));
  for (let node = target; node; node = node.parentElement) {
    if (node.matches("details")) node.open = true;
  }
  return target;
}

function selectTab(tab) {
  for (const other of tab.parentElement.children) {
    other.setAttribute("aria-selected", other === tab);
    other.tabIndex = other === tab ? 0 : -1;
    document.getElementById(other.getAttribute("aria-controls")).hidden = other !== tab;
  }
  tab.focus();
}

function foldModules(open) {
  for (const module of document.querySelectorAll("#modules details details")) module.open = open;
}

document.addEventListener("click", ({ target }) => {
  const link = target.closest("a");
  if (link) unfold(link.getAttribute("href"));
  if (target.matches("[role=tab]")) selectTab(target);
  if (target.matches("[data-open]")) foldModules(target.dataset.open === "true");
});
document.addEventListener("keydown", (event) => {
  // Alt and an arrow is the browser's Back or Forward.
  if (!event.target.matches("[role=tab]") || event.altKey || event.metaKey) return;
  const tabs = [...event.target.parentElement.children];
  const position = tabs.indexOf(event.target);
  const next = { ArrowLeft: position - 1, ArrowRight: position + 1, Home: 0, End: -1 }[event.key];
  if (next === undefined) return;
  event.preventDefault();
  selectTab(tabs.at(next % tabs.length));
});
unfold(location.hash)?.scrollIntoView();
