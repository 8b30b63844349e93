/* What the room sees of the current slide, with sizes in pixels of a slide that is 720 high. */
() => {
  const slide = Reveal.getCurrentSlide();
  let smallest = { size: Infinity };
  const cutOff = [];
  const box = (element) => element.getBoundingClientRect();
  const holds = (outer, inner) =>
    inner.left >= outer.left - 2 && inner.right <= outer.right + 2 &&
    inner.top >= outer.top - 4 && inner.bottom <= outer.bottom + 4;
  const check = (element, rectangle, name) => {
    const frames = [{ left: 0, top: 0, right: innerWidth, bottom: innerHeight }];
    for (let each = element; each !== slide; each = each.parentElement) {
      const clips = getComputedStyle(each).overflow !== "visible";
      if (clips || each.matches(".stage, pre, .bt-row")) frames.push(box(each));
    }
    if (!frames.every((frame) => holds(frame, rectangle))) cutOff.push(name);
  };
  const scaleOf = (element) => {
    if (element instanceof SVGElement) {
      const text = element.closest("text");
      const [drawn, own] = [box(text), text.getBBox()];
      return Math.hypot(drawn.width, drawn.height) / Math.hypot(own.width, own.height);
    }
    return element.currentCSSZoom * box(slide).height / slide.offsetHeight;
  };
  const walker = document.createTreeWalker(slide, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const element = walker.currentNode.parentElement;
    const words = walker.currentNode.data.trim();
    const range = document.createRange();
    range.selectNodeContents(walker.currentNode);
    if (!words || !range.getBoundingClientRect().width || !element.checkVisibility({ visibilityProperty: true })) continue;
    check(element, range.getBoundingClientRect(), words);
    const size = parseFloat(getComputedStyle(element).fontSize) * scaleOf(element) * 720 / innerHeight;
    if (size < smallest.size) smallest = { size, words };
  }
  for (const each of slide.querySelectorAll("svg, pre, table, .error")) {
    if (each.checkVisibility({ visibilityProperty: true })) check(each.parentElement, box(each), each.tagName);
  }
  return { cutOff, smallest };
}
