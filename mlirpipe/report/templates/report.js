const links = [...document.querySelectorAll("a")];
const targetOf = (hash) => document.getElementById(hash.slice(1));

// A link may point into a module, a kernel or a file that is folded away.
function unfold(target) {
  for (let node = target; node; node = node.parentElement) {
    if (node.matches("details")) node.open = true;
  }
  return target;
}

// Back would restore a distance from the page's top, which is wrong once something above has been
// unfolded. So the entry of the history that is left keeps the link, and its place in the window.
function follow(link) {
  const hash = link.getAttribute("href");
  history.replaceState({ link: links.indexOf(link), top: link.getBoundingClientRect().top }, "");
  // For the address that it is at already, the browser would make no new entry.
  if (hash === location.hash) history.pushState(null, "");
  unfold(targetOf(hash));
}

function returnTo(link, top) {
  if (!link.checkVisibility()) unfold(link);
  link.focus({ preventScroll: true });
  scrollBy(0, link.getBoundingClientRect().top - top);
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
  if (link) follow(link);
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
addEventListener("popstate", ({ state }) => {
  // The next frame comes after the browser's own scrolling, and before anything is painted.
  if (state) requestAnimationFrame(() => returnTo(links[state.link], state.top));
  else unfold(targetOf(location.hash));
});
unfold(targetOf(location.hash))?.scrollIntoView();
