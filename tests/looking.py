"""What a reader can see of a page, measured in the browser."""
# ruff: noqa: E501

SIZES = [(390, "screen"), (720, "screen"), (700, "print")]  # 700 px is the text width of A4

# Each box must have an area, lie inside its cell and the window, and be clear of the others.
_UNSEEN = """() => [...document.querySelectorAll(".matrix")].flatMap((table) => {
  const boxes = [...table.querySelectorAll(".chip, .square")].map((mark) =>
    ({ mark, box: mark.getBoundingClientRect(), cell: mark.closest("td").getBoundingClientRect() }));
  const touch = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
  return boxes.filter(({ mark, box, cell }) => !mark.checkVisibility() || box.width < 10 || box.height < 10
    || box.left < cell.left - 1 || box.right > Math.min(cell.right + 1, innerWidth)
    || mark.scrollWidth > mark.clientWidth + 1
    || boxes.some((other) => other.mark !== mark && touch(box, other.box))).map(({ mark }) => mark.title);
})"""

# WCAG's ratio, of each text against the nearest background that is behind it.
_FAINT = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((c) => c / 255)
    .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4))
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = (e) => (getComputedStyle(e).backgroundColor.startsWith("rgba")
    ? behind(e.parentElement) : getComputedStyle(e).backgroundColor);
  const hasText = (e) => [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim());
  return [...document.querySelectorAll("body *")].filter((e) => hasText(e) && e.checkVisibility())
    .filter((e) => getComputedStyle(e).opacity < 1
      || Math.abs(Math.log(light(getComputedStyle(e).color) / light(behind(e)))) < Math.log(4.5))
    .map((e) => `${e.tagName}.${e.className}: ${e.textContent.slice(0, 30)}`);
}"""


def unseen_verdicts(page):
    """The verdicts of a matrix or a map that cannot be seen whole, at each of `SIZES`."""
    unseen = {}
    for width, media in reversed(SIZES):  # print first, since it must open folds by itself
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        if media == "screen":
            page.eval_on_selector_all("details:has(.matrix)", "all => all.map(d => d.open = true)")
        unseen[width, media] = page.evaluate(_UNSEEN)
    return {size: titles for size, titles in unseen.items() if titles}


def faint_text(page):
    return sorted(set(page.evaluate(_FAINT)))
