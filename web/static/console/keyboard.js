// Unfold's menus, filters and switches answer only to clicks. This puts them in the tab order.
(() => {
  const CLICKABLE = ":is(a:not([href]), div, span, li)[x-on\\:click]:not(#changelist-filter-close)";

  document.addEventListener("DOMContentLoaded", () => {
    for (const element of document.querySelectorAll(CLICKABLE)) {
      element.tabIndex = 0;
      element.role = "button";
      if (element.textContent.trim() === "dock_to_right") element.ariaLabel = "Sidebar";
    }
  });

  document.addEventListener("keydown", (event) => {
    if (["Enter", " "].includes(event.key) && event.target.matches(CLICKABLE)) {
      event.preventDefault();
      event.target.click();
    }
  });
})();
