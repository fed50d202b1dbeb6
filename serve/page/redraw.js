// Whatever changes the page's state calls `redraw`, and each part of the page then brings itself up to date.

/** @type {(() => void)[]} */
const drawers = [];

/** @param {() => void} draw */
export function onRedraw(draw) {
  drawers.push(draw);
}

export function redraw() {
  for (const draw of drawers) draw();
}
