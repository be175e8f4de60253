"""Checks a page with axe-core, which .ci/javascript installs. It cannot judge contrast inside an SVG."""

from pathlib import Path

from playwright.sync_api import Page

AXE = Path(__file__).resolve().parent.parent / "build" / "axe.min.js"
_RUN = """async ([selector, runOnly]) => {
  for (const transition of document.getAnimations()) transition.finish();
  const options = { resultTypes: ["violations"], preload: false, ...(runOnly && { runOnly }) };
  const { violations } = await axe.run(selector ?? document, options);
  return violations.flatMap(({ id, nodes }) => nodes.map((at) => `${id}: ${at.html} ${at.failureSummary}`));
}"""


def violations(page: Page, selector: str | None = None, *, contrast_only: bool = False) -> list[str]:
    """What breaks any of axe's default rules, in the whole page or in the elements that `selector` picks."""
    if not page.evaluate("'axe' in globalThis"):
        page.add_script_tag(path=AXE)
    arguments = [selector, ["color-contrast"] if contrast_only else None]
    found = page.evaluate(_RUN, arguments)
    if any(fault.startswith("scrollable-region-focusable") for fault in found):
        page.wait_for_timeout(1000)  # the site's theme marks what scrolls only after a pause
        found = page.evaluate(_RUN, arguments)
    return [f"{page.url.rpartition('/')[2]}: {fault}" for fault in found]
